"""Options that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

from kvcompress.connectors.transformers.options import ModelOptions

Command = Callable[..., None]

Profile = Annotated[
    str | None,
    Option("--profile", metavar="PROFILE", help="A profile's file, id or hf:// address. By default, a kept one."),
]
Codecs = Annotated[
    list[str], Option("--codec", metavar="SPEC", help="A codec to compare, or your own as FILE.py:NAME; repeats.")
]
Url = Annotated[str, Argument(metavar="URL", help="A folder, or a URL such as redis://host:6379/0.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Force = Annotated[bool, Option("--force", "-f", help="Replace outputs that exist. An input is never replaced.")]
Salt = Annotated[str | None, Option("--tenant", "--salt", help="A tenant's salt. Tenants never share entries.")]
OnlyModel = Annotated[str | None, Option("--model", help="Only this model: its name as listed, or its digest.")]
OnlyTenant = Annotated[
    str | None, Option("--tenant", "--salt", help="Only this tenant: its salt, or its hash as listed.")
]
MaxNewTokens = Annotated[int, Option(min=1, help="The longest reply.")]

_MODEL_HELP = {
    "model": "A hub name or a folder.",
    "dtype": "For computing. By default the checkpoint's, or float32 where the processor is slow at that.",
    "cache_dtype": "What the cache is rounded to. By default --dtype if given, otherwise the checkpoint's.",
    "device": "By default a GPU, when there is one.",
    "device_map": "Spreads the model over devices, such as 'auto'.",
    "revision": "A branch, tag or commit on the hub.",
    "trust_remote_code": "Runs the model's own code.",
    "model_id": "Your own identity for the model, in place of the hash of its config and weights.",
}


def with_model_options(default_model: str | None = None) -> Callable[[Command], Command]:
    """Replaces a command's first parameter, a `ModelOptions`, with one option for each of its fields."""
    fields = dataclasses.fields(ModelOptions)
    model = inspect.Parameter.empty if default_model is None else default_model
    shared = [
        inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=model if field.name == "model" else field.default,
            annotation=Annotated[
                field.type,
                Option(f"--{field.name.replace('_', '-')}", help=_MODEL_HELP[field.name], rich_help_panel="Model"),
            ],
        )
        for field in fields
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**given: Any) -> None:
            command(ModelOptions(**{field.name: given.pop(field.name) for field in fields}), **given)

        parameters = [*list(inspect.signature(command).parameters.values())[1:], *shared]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
