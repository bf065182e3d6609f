from pathlib import Path
from typing import Annotated

from typer import Option

from kvcompress.cli.options import PromptFile, with_model_options
from kvcompress.cli.paths import protect_inputs, read_nonempty_text, shard_paths
from kvcompress.connectors.transformers.options import ModelOptions
from kvcompress.core.display import readable_size, show
from kvcompress.core.files import whole_output
from kvcompress.core.launch import launched_as


@with_model_options()
def extract(
    options: ModelOptions,
    prompt_file: PromptFile,
    output: Annotated[Path, Option("--output", "-o", help="The dump; under torchrun, a folder of one for each rank.")],
) -> None:
    """Prefill a prompt and write its cache, uncompressed."""
    from kvcompress.connectors.transformers import extraction
    from kvcompress.connectors.transformers.loading import load_model
    from kvcompress.connectors.transformers.prompts import encode_prompt
    from kvcompress.connectors.transformers.ranks import ranks_of
    from kvcompress.core.dump import DumpWriter
    from kvcompress.core.dump_layout import ShardPlace

    launch = launched_as()
    target = shard_paths(output, launch.size)[launch.rank] if launch else output
    protect_inputs([prompt_file, options.model], [target])
    text = read_nonempty_text(prompt_file)
    with whole_output(target) as staged, staged.open("wb") as file:
        model, tokenizer, cache_dtype = load_model(options)
        cache = extraction.extract(model, encode_prompt(tokenizer, text), dtype=cache_dtype)
        place = ShardPlace(*launch) if launch and launch.size > 1 else None
        DumpWriter(file, cache.layout, cache.token_ids, place).write(cache)
        file.flush()
        ranks_of(model).barrier()  # no shard appears unless all were written
    each = f" on each of {launch.size} ranks" if launch else ""
    show(f"{output}: {cache.tokens} tokens, {readable_size(cache.nbytes)}{each}")
