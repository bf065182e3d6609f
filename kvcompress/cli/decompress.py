from collections.abc import Sequence
from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO

from typer import Argument, Option

from kvcompress.cli.dump_options import shape_loader
from kvcompress.cli.options import Force, Profile
from kvcompress.cli.paths import check_outputs, output_paths, shard_paths, warn_of_name
from kvcompress.connectors.transformers.options import ModelOptions
from kvcompress.core.display import readable_size, show
from kvcompress.core.dtypes import torch_dtype
from kvcompress.core.errors import ModelError, UnsupportedError, UsageError, prefixed
from kvcompress.core.files import whole_outputs
from kvcompress.core.layout import Layout
from kvcompress.core.progress import log, track_bytes
from kvcompress.dumps.formats import WRITTEN
from kvcompress.dumps.forms import ENGINES, engine_of
from kvcompress.dumps.hints import Target

if TYPE_CHECKING:
    from kvcompress.codecs.container import Container
    from kvcompress.codecs.frames import FrameDecoder


class DumpFormat(StrEnum):
    safetensors = "safetensors"
    pt = "pt"
    llama_cpp = "llama.cpp"
    mlx = "mlx"


def _for_engines(*names: str, text: str, **settings: Any) -> Any:
    return Option(*names, help=text, rich_help_panel="llama.cpp and MLX", show_default=False, **settings)


def decompress(
    inputs: Annotated[list[Path], Argument(metavar="IN", help=".kvc files.")],
    output: Annotated[Path, Option("--output", "-o", help="A file, or a folder for several inputs or ranks.")],
    profile: Profile = None,
    tp: Annotated[int | None, Option(min=1, help="Write a dump for each of so many tensor-parallel ranks.")] = None,
    pp: Annotated[int | None, Option(min=1, help="Write dumps for each of so many pipeline stages.")] = None,
    form: Annotated[
        DumpFormat | None,
        Option(
            "--format",
            help="By default llama.cpp's and MLX's files go back as they came, and others become safetensors dumps. "
            "pt is torch's tuple of (key, value) pairs.",
        ),
    ] = None,
    force: Force = False,
    model: Annotated[str | None, _for_engines(text="A hub name or a folder. By default the cache's own.")] = None,
    cache_dtype: Annotated[str | None, _for_engines(text="As the engine keeps it. For llama.cpp, fp16.")] = None,
    flash_attn: Annotated[
        bool | None, _for_engines("--flash-attn/--no-flash-attn", text="As llama.cpp runs. By default on.")
    ] = None,
    streams: Annotated[
        int | None, _for_engines(text="llama-server's --parallel, unless its cache is unified.", min=1)
    ] = None,
    session: Annotated[
        bool | None, _for_engines("--session/--slot", text="For --prompt-cache, or by default for llama-server.")
    ] = None,
) -> None:
    """Turn .kvc files back into dumps, or into llama.cpp's or MLX's files."""
    from kvcompress.codecs.compression import require_backed
    from kvcompress.codecs.container import Container
    from kvcompress.codecs.frames import FrameDecoder
    from kvcompress.core.shards import shard_layout

    sharding, ranks, stages = bool(tp or pp), tp or 1, pp or 1
    if sharding and len(inputs) > 1:
        raise UsageError("--tp and --pp take one input")
    if output.suffix in (".npz", ".npy"):
        raise UsageError(f"{output.suffix} files are only read; write .safetensors or .pt")
    forms = [str(form or _usual_format(path, output, sharding)) for path in inputs]
    if (forms[0] == "pt" and stages > 1) or (forms[0] in ENGINES and sharding):
        option = "--pp" if stages > 1 else "--tp"
        raise UsageError(f"a {forms[0]} file cannot say which part it holds, so {option} needs safetensors")
    if (model or cache_dtype) and not {*forms} <= {*ENGINES}:
        raise UsageError("--model and --cache-dtype are only for llama.cpp's and MLX's files")
    suffixes = [WRITTEN.get(name, ".safetensors") for name in forms]
    if sharding:
        targets = [shard_paths(output, ranks * stages, suffixes[0])]
    else:
        targets = [[output_paths(inputs, output, suffix)[number]] for number, suffix in enumerate(suffixes)]
    check_outputs([*inputs, profile, model], [path for paths in targets for path in paths], force)
    warn_of_name(output, sum(map(len, targets)), suffixes[0])
    decoder, lines = FrameDecoder(profile), []
    dtype = torch_dtype(cache_dtype) if cache_dtype else None
    with whole_outputs() as outputs:
        for path, paths, name in zip(inputs, targets, forms, strict=True):
            with ExitStack() as stack:
                container = Container(stack.enter_context(path.open("rb")), str(path))
                require_backed(container, decoder)
                whole = container.layout
                layouts = [whole]
                if len(paths) > 1:
                    layouts = [shard_layout(whole, n % ranks, ranks, n // ranks, stages) for n in range(len(paths))]
                files = [stack.enter_context(outputs.stage(target).open("wb")) for target in paths]
                named = model or _own_model(whole, name)
                shape = shape_loader(ModelOptions(named)) if named else None
                wanted = Target(shape, model, dtype, flash_attn, streams, session)
                _write(container, decoder, files, layouts, name, wanted)
            kind = f", for {name}" * (name in ENGINES)
            lines += [
                f"{target}: {layout.tokens} tokens, {readable_size(layout.nbytes)}{kind}"
                for target, layout in zip(paths, layouts, strict=True)
            ]
    show(*lines)


def _usual_format(path: Path, output: Path, sharding: bool) -> str:
    from kvcompress.codecs.container import Container

    if output.suffix in (".pt", ".pth"):
        return "pt"
    with path.open("rb") as file:
        engine = engine_of(Container(file, str(path)).layout)
    is_named_otherwise = engine == "llama.cpp" and output.suffix == ".safetensors"
    return engine if engine and not (sharding or is_named_otherwise) else "safetensors"


def _own_model(layout: Layout, form: str) -> str | None:
    """Only if the file's arrangement depends on it, since its config may have to be downloaded."""
    depends = form == "llama.cpp" or any(layer.window for layer in layout.layers.values())
    return layout.model.name if layout.model and depends else None


def _write(
    container: "Container",
    decoder: "FrameDecoder",
    files: Sequence[BinaryIO],
    layouts: Sequence[Layout],
    form: str,
    target: Target,
) -> None:
    """Our dumps are written a block at a time. Other programs' files take a whole cache."""
    from kvcompress.codecs.compression import decode_blocks, token_ids_of
    from kvcompress.core.cache import KVCache
    from kvcompress.dumps.formats import write_dump_file
    from kvcompress.dumps.io import DumpWriter
    from kvcompress.dumps.layout import ShardPlace
    from kvcompress.dumps.programs.torch_files import left_out_of_pairs

    ids, whole = token_ids_of(container), None
    if form == "safetensors":
        target.require_plain()
        places = [ShardPlace(n, len(files)) if len(files) > 1 else None for n in range(len(files))]
        writers: list[DumpWriter | KVCache] = [
            DumpWriter(file, layout, ids, place) for file, layout, place in zip(files, layouts, places, strict=True)
        ]
    else:
        writers = [whole := KVCache.empty(container.layout, ids)]
    with track_bytes(f"Decompressing {Path(container.name).name}", container.layout.nbytes) as advance:
        for block in decode_blocks(container, decoder):
            for writer in writers:
                writer.write(block)
            advance(block.nbytes)
    if whole is None:
        return
    with prefixed(f"cannot write {container.name} as {form}: ", UnsupportedError, ModelError):
        for file, layout in zip(files, layouts, strict=True):
            write_dump_file(file, whole.read(layout), form, target)
    if form == "pt" and (lost := left_out_of_pairs(layouts[-1], ids is not None)):
        log.warning("A tuple of pairs holds only values. Left behind in %s: %s.", container.name, "; ".join(lost))
