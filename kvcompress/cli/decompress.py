from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kvcompress.cli.options import Profile
from kvcompress.cli.paths import output_paths, protect_inputs, shard_paths
from kvcompress.core.display import readable_size, show
from kvcompress.core.errors import UsageError
from kvcompress.core.files import whole_outputs


def decompress(
    inputs: Annotated[list[Path], Argument(metavar="IN...", help=".kvc files.")],
    output: Annotated[Path, Option("--output", "-o", help="A dump, or a folder for several inputs or ranks.")],
    profile: Profile = None,
    tp: Annotated[int | None, Option(min=1, help="Write a dump for each of so many tensor-parallel ranks.")] = None,
    pp: Annotated[int | None, Option(min=1, help="Write dumps for each of so many pipeline stages.")] = None,
) -> None:
    """Turn .kvc files back into dumps."""
    from kvcompress.codecs.compression import decode_blocks, token_ids_of
    from kvcompress.codecs.container import Container
    from kvcompress.codecs.frames import FrameDecoder
    from kvcompress.core.dump import DumpWriter
    from kvcompress.core.dump_layout import ShardPlace
    from kvcompress.core.shards import shard_layout

    sharding, ranks, stages = bool(tp or pp), tp or 1, pp or 1
    if sharding and len(inputs) > 1:
        raise UsageError("--tp and --pp take one input")
    targets = (
        [shard_paths(output, ranks * stages)]
        if sharding
        else [[p] for p in output_paths(inputs, output, ".safetensors")]
    )
    protect_inputs([*inputs, profile], [path for paths in targets for path in paths])
    decoder, lines = FrameDecoder(profile), []
    with whole_outputs() as outputs:
        for path, paths in zip(inputs, targets, strict=True):
            with ExitStack() as files:
                container, writers = Container(files.enter_context(path.open("rb")), str(path)), []
                for number, target in enumerate(paths):
                    layout, place = container.layout, ShardPlace(number, len(paths)) if len(paths) > 1 else None
                    layout = shard_layout(layout, number % ranks, ranks, number // ranks, stages) if place else layout
                    file = files.enter_context(outputs.stage(target).open("wb"))
                    writers.append(DumpWriter(file, layout, token_ids_of(container), place))
                    lines.append(f"{target}: {layout.tokens} tokens, {readable_size(layout.nbytes)}")
                for block in decode_blocks(container, decoder):
                    for writer in writers:
                        writer.write(block)
    show(*lines)
