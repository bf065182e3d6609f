from pathlib import Path
from typing import Annotated, Any

from typer import Option

from kvcompress.cli.engines import Engine, EngineArguments, EngineName, parse_engine_arguments
from kvcompress.cli.options import Force, with_model_options
from kvcompress.cli.paths import check_outputs, shard_paths
from kvcompress.cli.prompts import MessagesFile, Prompt, PromptFile, read_prompt
from kvcompress.connectors.transformers.options import ModelOptions
from kvcompress.core.display import readable_size, show
from kvcompress.core.files import whole_output, whole_outputs
from kvcompress.core.launch import launched_as
from kvcompress.core.progress import log
from kvcompress.dumps.formats import warn_if_misnamed


@with_model_options()
def extract(
    options: ModelOptions,
    output: Annotated[Path, Option("--output", "-o", help="The dump; with several ranks, a folder of one for each.")],
    prompt_file: PromptFile = None,
    messages: MessagesFile = None,
    engine: Engine = EngineName.transformers,
    engine_arg: EngineArguments = None,
    force: Force = False,
) -> None:
    """Prefill a prompt and write its cache, uncompressed."""
    arguments, prompt = parse_engine_arguments(engine, engine_arg), read_prompt(prompt_file, messages)
    if engine == EngineName.vllm:
        _extract_in_vllm(options, arguments, prompt, output, force)
    else:
        _extract_in_transformers(options, prompt, output, force)


def _extract_in_vllm(
    options: ModelOptions, arguments: dict[str, Any], prompt: Prompt, output: Path, force: bool
) -> None:
    from kvcompress.connectors.transformers.loading import load_tokenizer
    from kvcompress.connectors.vllm.offline import NOT_EXCHANGEABLE, offline_vllm, rank_count
    from kvcompress.dumps.io import DumpWriter
    from kvcompress.dumps.layout import ShardPlace

    ranks = rank_count(arguments)
    targets = shard_paths(output, ranks) if ranks > 1 else [output]
    check_outputs([prompt.path, options.model], targets, force)
    ids = prompt.ids(load_tokenizer(options))
    with whole_outputs() as outputs:
        staged = [outputs.stage(target) for target in targets]
        with offline_vllm(options, arguments) as vllm:
            if not vllm.exchanges:
                log.warning("Use this dump with vLLM only: %s.", NOT_EXCHANGEABLE)
            for number, (cache, path) in enumerate(zip(vllm.prefill(ids, vllm.parts), staged, strict=True)):
                with path.open("wb") as file:
                    place = ShardPlace(number, ranks) if ranks > 1 else None
                    DumpWriter(file, cache.layout, cache.token_ids, place).write(cache)
    _report(output, cache.tokens, cache.nbytes, ranks)


def _extract_in_transformers(options: ModelOptions, prompt: Prompt, output: Path, force: bool) -> None:
    from kvcompress.connectors.transformers import extraction
    from kvcompress.connectors.transformers.loading import load_model
    from kvcompress.connectors.transformers.ranks import ranks_of
    from kvcompress.dumps.io import DumpWriter
    from kvcompress.dumps.layout import ShardPlace

    launch = launched_as()
    targets = shard_paths(output, launch.size) if launch else [output]
    check_outputs([prompt.path, options.model], targets, force)  # all of them, so that the ranks agree
    target = targets[launch.rank if launch else 0]
    with whole_output(target) as staged, staged.open("wb") as file:
        model, tokenizer, cache_dtype = load_model(options)
        cache = extraction.extract(model, prompt.ids(tokenizer), dtype=cache_dtype)
        place = ShardPlace(*launch) if launch and launch.size > 1 else None
        DumpWriter(file, cache.layout, cache.token_ids, place).write(cache)
        file.flush()
        ranks_of(model).barrier()  # no shard appears unless all were written
    _report(output, cache.tokens, cache.nbytes, launch.size if launch else 1)


def _report(output: Path, tokens: int, size: int, ranks: int) -> None:
    warn_if_misnamed(output, ".safetensors")
    show(f"{output}: {tokens} tokens, {readable_size(size)}" + f" on each of {ranks} ranks" * (ranks > 1))
