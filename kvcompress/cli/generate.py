from contextlib import nullcontext
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from kvcompress.cli.dump_options import DumpOptions, with_dump_options
from kvcompress.cli.options import Json, MaxNewTokens, Profile, Salt, with_model_options
from kvcompress.cli.prompts import MessagesFile, PromptFile, read_prompt
from kvcompress.codecs.registry import DEFAULT_CODEC
from kvcompress.connectors.transformers.options import ModelOptions
from kvcompress.core.display import show, show_json
from kvcompress.core.errors import UsageError
from kvcompress.core.progress import log

if TYPE_CHECKING:
    from kvcompress.connectors.transformers.loading import LoadedModel
    from kvcompress.storage.store import Store


@with_model_options()
@with_dump_options
def generate(
    options: ModelOptions,
    reading: DumpOptions,
    prompt_file: PromptFile = None,
    messages: MessagesFile = None,
    cache: Annotated[Path | None, Option(help="A .kvc file, dump or folder of shards: the prompt's beginning.")] = None,
    store: Annotated[
        list[str] | None, Option(metavar="URL", help="A tier to restore from and save to; repeats, fastest first.")
    ] = None,
    codec: Annotated[
        str | None, Option(metavar="SPEC", help="For tiers whose URL names none. By default lossless.")
    ] = None,
    profile: Profile = None,
    tenant: Salt = None,
    save_every: Annotated[
        int | None, Option(min=32, metavar="TOKENS", help="Also saves sliding windows and recurrent state this often.")
    ] = None,
    max_new_tokens: MaxNewTokens = 64,
    temperature: Annotated[float, Option(min=0, help="Above 0, tokens are sampled.")] = 0,
    as_json: Json = False,
) -> None:
    """Continue a prompt, computing only what the cache or the store does not hold."""
    import torch

    from kvcompress.cli.caches import cache_loader
    from kvcompress.connectors.transformers.generation import FirstTokenClock, generate_counting
    from kvcompress.connectors.transformers.loading import load_model
    from kvcompress.connectors.transformers.placement import placement_of
    from kvcompress.storage.stats import MISS_REASONS
    from kvcompress.storage.store import Store

    if not store and (codec or tenant or save_every):
        raise UsageError("--codec, --tenant and --save-every are for a --store; a --cache file names its own codec")
    if not cache and reading.are_given:
        raise UsageError("--layout, --shards, --token-ids, --row and --block-size are for a --cache")
    prompt = read_prompt(prompt_file, messages)
    open_cache = cache_loader(cache, reading.hints(), profile) if cache else None
    with Store(store, codec or DEFAULT_CODEC, profile=profile) if store else nullcontext() as opened:
        model, tokenizer, cache_dtype = loaded = load_model(options)
        ids, part = prompt.ids(tokenizer, to_answer=True), placement_of(model).shape
        if opened:
            _prepare(opened, loaded)
        load_cache = open_cache(part, model.device) if open_cache else None
        clock = FirstTokenClock()
        settings: dict[str, Any] = {"max_new_tokens": max_new_tokens, "num_beams": 1, "streamer": clock}
        # A start token may have the padding's id.
        settings["attention_mask"] = torch.ones(1, len(ids), dtype=torch.int64, device=model.device)
        settings |= {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}

        started = perf_counter()
        restored = load_cache() if load_cache else None
        output, (restored_tokens,), (miss,) = generate_counting(
            model, ids, restored, opened, tenant, cache_dtype, settings, save_every
        )
    text, seconds = tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True), clock.time - started
    if as_json:
        counts = {"prompt_tokens": len(ids), "restored_tokens": restored_tokens, "ttft_seconds": seconds}
        show_json({"text": text, **counts, "miss": miss and {"reason": miss, "meaning": MISS_REASONS[miss]}})
    else:
        log.info("Restored %d of %d prompt tokens; the first new one took %.2f s.", restored_tokens, len(ids), seconds)
        if miss:
            log.info("The store gave no more: %s.", MISS_REASONS[miss])
        show(text)


def _prepare(store: "Store", loaded: "LoadedModel") -> None:
    """Finds the profile, here or in the store, or else calibrates, before the clock starts."""
    from kvcompress.codecs.transform.profile_home import keep_profile
    from kvcompress.connectors.transformers.calibration.run import ensure_profile
    from kvcompress.connectors.transformers.ranks import ranks_of
    from kvcompress.connectors.transformers.stored import ModelStore, namespace
    from kvcompress.core.errors import ProfileError

    ours, lacking = namespace(loaded.model, dtype=loaded.cache_dtype), False
    try:
        store.prepare(ours)
    except ProfileError:
        lacking = True
    if [1] in ranks_of(loaded.model).numbers([lacking]):
        keep_profile(ensure_profile(loaded.model, loaded.tokenizer))
    ModelStore(loaded.model, store, loaded.cache_dtype, None)  # fuses the profile's matrices
