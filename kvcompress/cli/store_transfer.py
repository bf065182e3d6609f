"""`store put` and `store get`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kvcompress.cli.dump_options import DumpOptions, ModelIdentity, with_dump_options
from kvcompress.cli.options import Force, Profile, Salt, Url
from kvcompress.cli.paths import check_outputs
from kvcompress.cli.prompts import MessagesFile, PromptFile, read_prompt
from kvcompress.codecs.registry import DEFAULT_CODEC
from kvcompress.core.display import show
from kvcompress.core.errors import InputError, StoreError, UsageError
from kvcompress.core.files import whole_output
from kvcompress.dumps.formats import warn_if_misnamed
from kvcompress.dumps.forms import require_arranged
from kvcompress.dumps.hints import DumpHints

Codec = Annotated[str | None, Option(metavar="SPEC", help="If the URL names none. By default lossless.")]

_TIMEOUT = 5.0


@with_dump_options
def put(
    url: Url,
    file: Annotated[Path, Argument(help="A .kvc file, a dump or a folder of shards, with token ids and its model.")],
    reading: DumpOptions,
    codec: Codec = None,
    profile: Profile = None,
    tenant: Salt = None,
    model_id: ModelIdentity = None,
) -> None:
    """Store a file's cache. A lossy .kvc file keeps its own codec, and is never encoded again."""
    from kvcompress.cli.caches import open_source, require_token_ids
    from kvcompress.storage.transfer import put_file

    with open_source(file, reading.hints(model_id)) as source:
        require_arranged(source.layout, file)
        require_token_ids(source, file)
        if source.layout.model is None:
            raise InputError(
                f"{file} does not say which model it is from; give the model's digest with --model-id "
                "(`kvcompress inspect` shows it for a profile, or for a dump from `extract`)"
            )
        stored, spec = put_file(url, source, codec, profile, tenant, _TIMEOUT)
    if stored < source.layout.tokens:
        raise StoreError(f"the store gives back only {stored} of the {source.layout.tokens} tokens; is it too small?")
    show(f"Stored {stored} tokens with {spec}.")


def get(
    url: Url,
    output: Annotated[Path, Option("--output", "-o", help="A dump if it ends in .safetensors, and else a .kvc file.")],
    model: Annotated[
        str | None, Option(help="Its name as `store stats` lists it. Only its tokenizer is loaded.")
    ] = None,
    prompt_file: PromptFile = None,
    messages: MessagesFile = None,
    like: Annotated[Path | None, Option(help="Or a cache file, whose model and tokens are asked for.")] = None,
    model_id: Annotated[str | None, Option(help="The model's digest, if its name is not enough.")] = None,
    cache_dtype: Annotated[str | None, Option(help="If the store has the model's caches in several.")] = None,
    codec: Codec = None,
    profile: Profile = None,
    tenant: Salt = None,
    force: Force = False,
) -> None:
    """Write the longest stored prefix of a prompt to a file. Fails on a miss."""
    from kvcompress.cli.caches import open_source
    from kvcompress.core.cache import as_token_ids
    from kvcompress.storage.keys import Namespace
    from kvcompress.storage.store import Store
    from kvcompress.storage.transfer import export_dump, export_frames, namespace_named, require_no_errors

    check_outputs([prompt_file, messages, like, profile, model], [output], force)
    if like and not (model or prompt_file or messages):
        with open_source(like, DumpHints()) as source:
            if source.token_ids is None or source.layout.start:
                raise InputError(f"{like} lacks the token ids from position 0 on")
            namespace, ids = Namespace.of(source.layout, salt=tenant), as_token_ids(source.token_ids)
    elif model and (prompt_file or messages) and not like:
        from kvcompress.connectors.transformers.loading import load_tokenizer
        from kvcompress.connectors.transformers.options import ModelOptions

        namespace = namespace_named(url, model_id or model, cache_dtype, tenant)
        ids = as_token_ids(read_prompt(prompt_file, messages).ids(load_tokenizer(ModelOptions(model))))
    else:
        raise UsageError("give --model and --prompt-file, or else --like")

    with (
        whole_output(output) as staged,
        staged.open("wb") as file,
        Store(url, codec or DEFAULT_CODEC, profile=profile, timeout=_TIMEOUT) as store,
    ):
        export = export_dump if output.suffix == ".safetensors" else export_frames
        tokens = export(store, namespace, ids, file)
        require_no_errors(store.stats().tiers[0])
        if not tokens:
            raise StoreError(
                "the store holds no prefix of this prompt for this model, tenant and codec; "
                "lossy entries, which `store stats` lists by codec, are read only with their --codec"
            )
    warn_if_misnamed(output, ".safetensors" if output.suffix == ".safetensors" else ".kvc")
    show(f"{output}: {tokens} of {len(ids)} tokens")
