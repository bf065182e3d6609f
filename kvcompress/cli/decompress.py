from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kvcompress.cli.options import Profile
from kvcompress.cli.paths import output_paths, protect_inputs
from kvcompress.core.display import readable_size, show
from kvcompress.core.files import whole_outputs


def decompress(
    inputs: Annotated[list[Path], Argument(metavar="IN...", help=".kvc files.")],
    output: Annotated[Path, Option("--output", "-o", help="A dump, or a folder for several inputs.")],
    profile: Profile = None,
) -> None:
    """Turn .kvc files back into dumps."""
    from kvcompress.codecs.compression import decode_blocks, token_ids_of
    from kvcompress.codecs.container import Container
    from kvcompress.codecs.frames import FrameDecoder
    from kvcompress.core.dump import write_dump

    targets = output_paths(inputs, output, ".safetensors")
    protect_inputs([*inputs, profile], targets)
    decoder, lines = FrameDecoder(profile), []
    with whole_outputs() as outputs:
        for path, target in zip(inputs, targets, strict=True):
            with path.open("rb") as source:
                container = Container(source, str(path))
                with outputs.stage(target).open("wb") as file:
                    write_dump(file, container.layout, token_ids_of(container), decode_blocks(container, decoder))
            lines.append(f"{target}: {container.layout.tokens} tokens, {readable_size(container.layout.nbytes)}")
    show(*lines)
