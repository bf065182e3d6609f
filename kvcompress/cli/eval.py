from pathlib import Path
from typing import Annotated

from typer import Option

from kvcompress.cli.engines import Engine, EngineArguments, EngineName, parse_engine_arguments
from kvcompress.cli.options import MaxNewTokens, Profile, with_model_options
from kvcompress.cli.paths import protect_inputs
from kvcompress.codecs.registry import parse_spec
from kvcompress.connectors.transformers.options import ModelOptions
from kvcompress.core.display import show
from kvcompress.core.errors import UsageError
from kvcompress.core.files import whole_outputs
from kvcompress.core.launch import is_first_rank
from kvcompress.eval import report
from kvcompress.eval.data import first_questions, read_squad
from kvcompress.eval.results import MAX_NEW_TOKENS


@with_model_options()
def evaluate(
    options: ModelOptions,
    data: Annotated[Path, Option(help="Questions, in SQuAD's JSON format.")],
    codec: Annotated[list[str], Option(metavar="SPEC", help="A codec to compare; repeats.")],
    output: Annotated[Path, Option("--output", "-o", help="A folder for results.json and answers.jsonl.")],
    profile: Profile = None,
    limit: Annotated[int | None, Option(min=1, help="Ask only the first so many questions.")] = None,
    max_new_tokens: MaxNewTokens = MAX_NEW_TOKENS,
    engine: Engine = EngineName.transformers,
    prefill_engine: Annotated[
        EngineName | None, Option(help="What makes the caches, if not --engine.", rich_help_panel="Engine")
    ] = None,
    engine_arg: EngineArguments = None,
) -> None:
    """Answer questions from compressed caches, and compare size and quality with the uncompressed run."""
    needs_profile = [parse_spec(spec).codec_type.needs_profile for spec in codec]
    arguments = parse_engine_arguments(engine, engine_arg)
    if (engine, prefill_engine) == (EngineName.transformers, EngineName.vllm):
        raise UsageError("--prefill-engine vllm needs --engine vllm")
    passages = first_questions(read_squad(data), limit) if limit else read_squad(data)
    targets = [output / "results.json", output / "answers.jsonl"]
    protect_inputs([data, profile], targets)

    from kvcompress.codecs.transform.profile_home import load_profile
    from kvcompress.connectors.transformers.loading import load_model
    from kvcompress.eval import runner
    from kvcompress.eval.in_vllm import evaluate_in_vllm

    given = load_profile(profile) if profile and any(needs_profile) else None
    with whole_outputs() as outputs:
        staged = [outputs.stage(path) for path in targets if is_first_rank()]
        if engine == EngineName.vllm:
            result = evaluate_in_vllm(
                options,
                arguments,
                passages,
                codec,
                prefill_in_transformers=prefill_engine == EngineName.transformers,
                profile=given,
                max_new_tokens=max_new_tokens,
            )
        else:
            model, tokenizer, cache_dtype = load_model(options)
            result = runner.evaluate(
                model, tokenizer, passages, codec, profile=given, cache_dtype=cache_dtype, max_new_tokens=max_new_tokens
            )
        for file, contents in zip(
            staged, (report.results_json(result, str(data)), report.answers_jsonl(result)), strict=False
        ):
            file.write_bytes(contents)
    show(report.summary_table(result), "", report.conditions(result))
