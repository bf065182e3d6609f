from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from kvcompress.cli.dump_options import DumpOptions, with_dump_options
from kvcompress.cli.options import Force, with_model_options
from kvcompress.cli.paths import check_outputs, read_nonempty_text
from kvcompress.connectors.transformers.options import ModelOptions
from kvcompress.core.display import readable_size, show
from kvcompress.core.errors import UsageError
from kvcompress.core.files import whole_outputs
from kvcompress.core.launch import is_first_rank
from kvcompress.core.progress import log

if TYPE_CHECKING:
    from kvcompress.codecs.transform.profile import Profile


@with_model_options(default_model="")
@with_dump_options
def calibrate(
    options: ModelOptions,
    reading: DumpOptions,
    text: Annotated[list[Path] | None, Option(help="Text like yours, to read beside our own; repeats.")] = None,
    dumps: Annotated[
        list[Path] | None,
        Option(
            "--from",
            metavar="DUMP...",
            help="Learn from dumps or folders of them. Of --model, only the config is read.",
        ),
    ] = None,
    more_dumps: Annotated[list[Path] | None, Argument(hidden=True, metavar="DUMP")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="A copy, besides the one that is kept.")] = None,
    quick: Annotated[bool, Option("--quick", help="A rough profile, used only where it is named.")] = False,
    samples: Annotated[int | None, Option(min=1, help="How many pieces of text to read.")] = None,
    sample_tokens: Annotated[int | None, Option(min=32, help="The length of each piece.")] = None,
    group_layers: Annotated[
        int | None, Option(min=1, help="Layers coded together. More gives smaller caches and a larger profile.")
    ] = None,
    kvtc: Annotated[bool, Option("--kvtc", help="A baseline in KVTC's style, used only where it is named.")] = False,
    seed: int = 0,
    force: Force = False,
) -> None:
    """Make a model's profile for the transform codec, and keep it in your data folder."""
    if more_dumps and not dumps:
        raise UsageError(f"unexpected argument {more_dumps[0]}; text goes behind --text, and dumps behind --from")
    if not dumps and not options.model:
        raise UsageError("give --model, or dumps with --from")
    if dumps and (text or quick or samples or sample_tokens or seed):
        raise UsageError(
            "--from reads whole dumps, so it takes no --text, --quick, --samples, --sample-tokens or --seed"
        )
    if not dumps and reading.are_given:
        raise UsageError("--layout, --shards, --token-ids, --row and --block-size are for the dumps behind --from")
    paths = [*(dumps or ()), *(more_dumps or ())]
    check_outputs([*(text or ()), *paths, *reading.files], [output], force)
    texts = [read_nonempty_text(path) for path in text or ()]

    from kvcompress.codecs.transform.profile_home import kept_path

    with whole_outputs() as outputs:
        staged = outputs.stage(output) if output and is_first_rank() else None
        if paths:
            profile = _from_dumps(paths, reading, options, group_layers, kvtc)
        else:
            from kvcompress.connectors.transformers.calibration import run
            from kvcompress.connectors.transformers.loading import load_model

            model, tokenizer, _ = load_model(options)
            profile = run.calibrate(
                model,
                tokenizer,
                texts,
                quick=quick,
                samples=samples,
                sample_tokens=sample_tokens,
                group_layers=group_layers,
                seed=seed,
                kvtc=kvtc,
            )
        if staged:
            profile.save(staged)
    show(f"{output or kept_path(profile.id)}: profile {profile.id}, {readable_size(profile.nbytes)}")


def _from_dumps(
    paths: list[Path], reading: DumpOptions, options: ModelOptions, group_layers: int | None, kvtc: bool
) -> "Profile":
    from kvcompress.cli.caches import open_dumps
    from kvcompress.codecs.transform.from_dumps import calibrate_from

    found = open_dumps(paths, reading.hints())
    caches, ropes = {f"{path} (input {n})": source for n, (path, source) in enumerate(found, 1)}, []
    if options.model:
        from kvcompress.connectors.transformers.loading import load_config
        from kvcompress.connectors.transformers.rope_config import ropes_in

        ropes = ropes_in(load_config(options))
    if not ropes:
        cause = "Its config names no RoPE that is known" if options.model else "Without --model, the RoPE is unknown"
        log.warning("%s, so keys stay rotated. If they are, caches will be larger.", cause)
    return calibrate_from(caches, ropes=ropes, group_layers=group_layers, kvtc=kvtc)
