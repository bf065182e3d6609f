from pathlib import Path
from typing import Annotated

from typer import Option

from kvcompress.cli.options import with_model_options
from kvcompress.cli.paths import protect_inputs, read_nonempty_text
from kvcompress.connectors.transformers.options import ModelOptions
from kvcompress.core.display import readable_size, show
from kvcompress.core.files import whole_outputs
from kvcompress.core.launch import is_first_rank


@with_model_options()
def calibrate(
    options: ModelOptions,
    text: Annotated[
        list[Path] | None, Option(help="Text like yours; repeats. Without it, the model writes its own.")
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="A copy, besides the one that is kept.")] = None,
    quick: Annotated[bool, Option("--quick", help="A rough profile, used only where it is named.")] = False,
    samples: Annotated[int | None, Option(min=1, help="How many pieces of text to read.")] = None,
    sample_tokens: Annotated[int | None, Option(min=32, help="The length of each piece.")] = None,
    group_layers: Annotated[
        int | None, Option(min=1, help="Layers coded together. More gives smaller caches and a larger profile.")
    ] = None,
    seed: int = 0,
) -> None:
    """Make a model's profile for the transform codec, and keep it in your data folder."""
    from kvcompress.codecs.transform.profile_home import kept_path
    from kvcompress.connectors.transformers.calibration import run
    from kvcompress.connectors.transformers.loading import load_model

    protect_inputs([*(text or ()), options.model], [output])
    texts = [read_nonempty_text(path) for path in text or ()]
    with whole_outputs() as outputs:
        staged = outputs.stage(output) if output and is_first_rank() else None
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
        )
        if staged:
            profile.save(staged)
    show(f"{output or kept_path(profile.id)}: profile {profile.id}, {readable_size(profile.nbytes)}")
