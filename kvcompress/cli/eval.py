from collections.abc import Callable
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from kvcompress.cli.engines import Engine, EngineArguments, EngineName, parse_engine_arguments
from kvcompress.cli.options import Codecs, Force, Profile, with_model_options
from kvcompress.cli.paths import check_outputs
from kvcompress.connectors.transformers.options import ModelOptions
from kvcompress.core.display import show
from kvcompress.core.errors import UsageError
from kvcompress.core.files import Outputs, read_text
from kvcompress.core.launch import is_first_rank, launched_as
from kvcompress.eval.data import read_plain_text, read_questions

if TYPE_CHECKING:
    from kvcompress.eval.tasks import Task


class TaskName(StrEnum):
    qa = "qa"
    perplexity = "perplexity"
    needle = "needle"


class TooLong(StrEnum):
    cut = "cut"
    skip = "skip"


_PROMPTING = {"instruction", "prompt_template", "no_chat_template", "max_new_tokens"}
_OPTIONS_OF = {
    TaskName.qa: _PROMPTING | {"column", "too_long", "max_length", "max_f1_drop"},
    TaskName.perplexity: {"length", "scored_tokens"},
    TaskName.needle: _PROMPTING | {"length", "depth", "repeats", "seed", "max_f1_drop"},
}


def _task_option(*names: str, **settings: Any) -> Any:
    return Option(*names, rich_help_panel="Task", **settings)


@with_model_options()
def evaluate(
    options: ModelOptions,
    codec: Codecs,
    output: Annotated[
        Path, Option("--output", "-o", help="A folder for the report. An interrupted run resumes there.")
    ],
    data: Annotated[
        Path | None, Option(help="Questions as JSON, Parquet or CSV; or text, for the other tasks.")
    ] = None,
    profile: Profile = None,
    limit: Annotated[int | None, Option(min=1, help="Ask only the first so many questions.")] = None,
    max_f1_drop: Annotated[
        float | None, Option(min=0, help="Name the smallest codec within this, or exit with 1.")
    ] = None,
    max_kl: Annotated[float | None, Option(min=0, help="The same for KL.")] = None,
    transfer_via: Annotated[str | None, Option(metavar="URL", help="The store to time reads from.")] = None,
    data_parallel: Annotated[bool, Option("--data-parallel", help="Under torchrun, split the contexts.")] = False,
    task: Annotated[TaskName, _task_option()] = TaskName.qa,
    column: Annotated[
        list[str] | None,
        _task_option(metavar="PART=NAME", help="The column with the context, question, answers or id."),
    ] = None,
    instruction: Annotated[str | None, _task_option(help="The system message.")] = None,
    prompt_template: Annotated[Path | None, _task_option(help="A file with {context} and then {question}.")] = None,
    no_chat_template: Annotated[bool, _task_option("--no-chat-template", help="Prompt with plain text.")] = False,
    max_new_tokens: Annotated[int | None, _task_option(min=1, help="The longest reply; by default 32.")] = None,
    too_long: Annotated[
        TooLong | None, _task_option(help="Cut such a context's middle (the default), or skip it.")
    ] = None,
    max_length: Annotated[int | None, _task_option(min=1, help="A limit on positions below the model's.")] = None,
    length: Annotated[list[int] | None, _task_option(min=1, help="A context's tokens; repeats for needle.")] = None,
    scored_tokens: Annotated[int | None, _task_option(min=1, help="For perplexity, after each context.")] = None,
    depth: Annotated[list[float] | None, _task_option(min=0, max=1, help="Where a needle lies; repeats.")] = None,
    repeats: Annotated[int | None, _task_option(min=1, help="Needles for each length and depth.")] = None,
    seed: Annotated[int | None, _task_option(help="For the needles.")] = None,
    engine: Engine = EngineName.transformers,
    prefill_engine: Annotated[
        EngineName | None, Option(help="What makes the caches, if not --engine.", rich_help_panel="Engine")
    ] = None,
    engine_arg: EngineArguments = None,
    force: Force = False,
) -> None:
    """Answer questions from compressed caches, and compare size and quality with the uncompressed run."""
    every = set().union(*_OPTIONS_OF.values())
    given = {
        name: value for name, value in locals().items() if name in every and value is not None and value is not False
    }
    if unused := sorted(given.keys() - _OPTIONS_OF[task]):
        raise UsageError(f"--{unused[0].replace('_', '-')} means nothing for --task {task}")
    arguments = parse_engine_arguments(engine, engine_arg)
    if (engine, prefill_engine) == (EngineName.transformers, EngineName.vllm):
        raise UsageError("--prefill-engine vllm needs --engine vllm")
    if data_parallel and (engine == EngineName.vllm or not launched_as()):
        raise UsageError("--data-parallel is for Transformers under torchrun")

    from kvcompress.codecs.transform.profile_home import load_profile
    from kvcompress.connectors.transformers.loading import load_model, load_tokenizer
    from kvcompress.eval import runner
    from kvcompress.eval.contenders import need_profile
    from kvcompress.eval.in_vllm import evaluate_in_vllm
    from kvcompress.eval.report import REPORT_NAMES, terminal, write_report
    from kvcompress.eval.verdict import judge

    found = load_profile(profile) if need_profile(codec) and profile else None
    resumes = any(output.glob("progress/*/*.jsonl"))
    check_outputs([data, profile, prompt_template], [output / name for name in REPORT_NAMES], force or resumes)
    _require_writable(output / REPORT_NAMES[0])
    chosen = _task_maker(task, data, limit, given)(load_tokenizer(options))
    if engine == EngineName.vllm:
        plan = runner.Plan(chosen, codec, None, output, transfer_via)
        result = evaluate_in_vllm(options, arguments, plan, found, prefill_engine == EngineName.transformers)
    else:
        model, tokenizer, cache_dtype = load_model(options, whole=data_parallel)
        result = runner.evaluate(
            model,
            tokenizer,
            chosen,
            codec,
            profile=found,
            cache_dtype=cache_dtype,
            folder=output,
            transfer_via=transfer_via,
            data_parallel=data_parallel,
        )
    if not is_first_rank():
        return
    verdict = None if max_f1_drop is None and max_kl is None else judge(result, max_f1_drop, max_kl)
    write_report(result, output, verdict=verdict, extra={"data": data, "limit": limit, "columns": column})
    show(*terminal.summary(result), f"The report is {output / 'report.html'}.", *([str(verdict)] if verdict else []))
    if verdict and verdict.smallest is None:
        raise Exit(1)


def _require_writable(path: Path) -> None:
    """Before the work, and leaving nothing behind."""
    if is_first_rank():
        outputs = Outputs()
        try:
            outputs.stage(path)
        finally:
            outputs.discard()


def _task_maker(name: TaskName, data: Path | None, limit: int | None, given: dict[str, Any]) -> Callable[[Any], "Task"]:
    """Reads the data now, so that a fault in it shows before a model is looked for."""
    from kvcompress.eval.tasks import Needle, Perplexity, Prompt, QuestionAnswering

    def passed(**names: str) -> dict[str, Any]:
        return {ours: given[option] for ours, option in names.items() if option in given}

    template = (
        read_text(given["prompt_template"]).replace("\r\n", "\n").rstrip("\n") if "prompt_template" in given else None
    )
    prompt = Prompt(given.get("instruction"), template, "no_chat_template" not in given)
    asking = {"prompt": prompt, **passed(max_new_tokens="max_new_tokens")}
    if name == TaskName.needle:
        grid = passed(lengths="length", depths="depth", repeats="repeats", seed="seed")
        return partial(Needle, haystack=read_plain_text(data) if data else None, limit=limit, **grid, **asking)
    if data is None:
        raise UsageError(f"--task {name} needs --data")
    if name == TaskName.perplexity:
        if len(lengths := given.get("length", [])) > 1:
            raise UsageError("--task perplexity takes one --length")
        sizes = passed(scored_tokens="scored_tokens") | ({"context_tokens": lengths[0]} if lengths else {})
        return partial(Perplexity, text=read_plain_text(data), limit=limit, **sizes)
    if malformed := [item for item in given.get("column", ()) if "=" not in item]:
        raise UsageError(f"--column {malformed[0]} must be PART=NAME, such as question=query")
    passages = read_questions(data, columns=dict(item.split("=", 1) for item in given.get("column", ())), limit=limit)
    skip = given.get("too_long") == TooLong.skip
    return partial(QuestionAnswering, passages=passages, skip_long=skip, **passed(max_length="max_length"), **asking)
