from pathlib import Path
from typing import Annotated

from typer import Option

from kvcompress.cli.options import PromptFile, with_model_options
from kvcompress.cli.paths import protect_inputs, read_nonempty_text
from kvcompress.connectors.transformers.options import ModelOptions
from kvcompress.core.display import readable_size, show
from kvcompress.core.files import whole_output


@with_model_options()
def extract(
    options: ModelOptions,
    prompt_file: PromptFile,
    output: Annotated[Path, Option("--output", "-o", help="The dump, a safetensors file.")],
) -> None:
    """Prefill a prompt and write its cache, uncompressed."""
    from kvcompress.connectors.transformers import extraction
    from kvcompress.connectors.transformers.loading import load_model
    from kvcompress.connectors.transformers.prompts import encode_prompt
    from kvcompress.core.dump import write_dump

    protect_inputs([prompt_file], [output])
    text = read_nonempty_text(prompt_file)
    with whole_output(output) as staged, staged.open("wb") as file:
        model, tokenizer, cache_dtype = load_model(options)
        cache = extraction.extract(model, encode_prompt(tokenizer, text), dtype=cache_dtype)
        write_dump(file, cache.layout, cache.token_ids, [cache])
    show(f"{output}: {cache.tokens} tokens, {readable_size(cache.nbytes)}")
