from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kvcompress.cli.options import Profile
from kvcompress.cli.paths import output_paths, protect_inputs
from kvcompress.codecs.registry import DEFAULT_CODEC, codec_for, parse_spec
from kvcompress.core.display import readable_size, show
from kvcompress.core.errors import InputError, MismatchError, ProfileError
from kvcompress.core.files import whole_outputs


def compress(
    inputs: Annotated[list[Path], Argument(metavar="IN...", help="Dumps.")],
    output: Annotated[Path, Option("--output", "-o", help="A .kvc file, or a folder for several inputs.")],
    codec: Annotated[str, Option(metavar="SPEC", help="Such as transform or transform:small.")] = DEFAULT_CODEC,
    profile: Profile = None,
) -> None:
    """Compress dumps into .kvc files."""
    from kvcompress.cli.caches import open_dump
    from kvcompress.codecs.compression import write_compressed

    parse_spec(codec)
    targets = output_paths(inputs, output, ".kvc")
    protect_inputs([*inputs, profile], targets)
    lines = []
    with whole_outputs() as outputs:
        for path, target in zip(inputs, targets, strict=True):
            dump = open_dump(path)
            try:
                chosen = codec_for(dump.layout, codec, profile)
                with outputs.stage(target).open("wb") as file:
                    stored = write_compressed(file, dump, chosen)
            except (InputError, MismatchError, ProfileError) as error:
                raise type(error)(f"cannot compress {path}: {error}") from None
            raw = dump.layout.nbytes
            used = f" and a profile of {readable_size(chosen.profile.nbytes)}" if chosen.profile else ""
            lines.append(
                f"{target}: {dump.layout.tokens} tokens, {readable_size(raw)} to {readable_size(stored)}, "
                f"{raw / stored:.2f} times, with {chosen.spec}{used}"
            )
    show(*lines)
