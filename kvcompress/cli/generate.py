import json
from pathlib import Path
from time import perf_counter
from typing import Annotated

from typer import Option

from kvcompress.cli.options import MaxNewTokens, Profile, PromptFile, with_model_options
from kvcompress.cli.paths import read_nonempty_text
from kvcompress.connectors.transformers.options import ModelOptions
from kvcompress.core.display import show
from kvcompress.core.progress import log


@with_model_options()
def generate(
    options: ModelOptions,
    prompt_file: PromptFile,
    cache: Annotated[Path | None, Option(help="A .kvc file or dump of the prompt's beginning.")] = None,
    profile: Profile = None,
    max_new_tokens: MaxNewTokens = 64,
    temperature: Annotated[float, Option(min=0, help="Above 0, tokens are sampled.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object, with counts and timing.")] = False,
) -> None:
    """Continue a prompt, computing only what the cache does not hold."""
    from kvcompress.cli.caches import cache_loader
    from kvcompress.connectors.transformers import generation
    from kvcompress.connectors.transformers.loading import load_model
    from kvcompress.connectors.transformers.prompts import encode_prompt

    prompt = read_nonempty_text(prompt_file)
    load_cache = cache_loader(cache, profile) if cache else None
    model, tokenizer, cache_dtype = load_model(options)
    ids = encode_prompt(tokenizer, prompt)
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}

    started, clock = perf_counter(), generation.FirstTokenClock()
    restored = load_cache(model.device) if load_cache else None
    output = generation.generate(
        model,
        ids,
        restored,
        cache_dtype=cache_dtype,
        max_new_tokens=max_new_tokens,
        num_beams=1,
        streamer=clock,
        **sampling,
    )
    text = tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True)
    restored_tokens, seconds = min(restored.tokens, len(ids) - 1) if restored else 0, clock.time - started
    if as_json:
        counts = {"prompt_tokens": len(ids), "restored_tokens": restored_tokens, "ttft_seconds": seconds}
        print(json.dumps({"text": text, **counts}))
    else:
        log.info("Restored %d of %d prompt tokens; the first new one took %.2f s.", restored_tokens, len(ids), seconds)
        show(text)
