"""The options of every command that reads dumps."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from kvcompress.cli.options import Command
from kvcompress.connectors.transformers.options import ModelOptions
from kvcompress.core.errors import UsageError
from kvcompress.core.layout import ModelId, checked_identity
from kvcompress.dumps.hints import DumpHints, ModelShape, parse_axes


@dataclass(frozen=True)
class DumpOptions:
    layout: str | None = None
    shards: bool = False
    token_ids: Path | None = None
    row: int | None = None
    block_size: int | None = None
    model: ModelOptions | None = None

    @property
    def are_given(self) -> bool:
        """Besides the model."""
        return self != DumpOptions(model=self.model)

    @property
    def files(self) -> list[Path | str | None]:
        """What these options read."""
        return [self.token_ids, self.model.model if self.model else None]

    def hints(self, model_id: str | None = None) -> DumpHints:
        axes, ids = None if self.layout is None else parse_axes(self.layout), None
        if self.token_ids:
            from kvcompress.dumps.token_ids import read_token_ids

            ids = read_token_ids(self.token_ids)
        shape = shape_loader(self.model) if self.model else None
        identity = (
            ModelId(self.model.model if self.model else model_id, checked_identity(model_id)) if model_id else None
        )
        return DumpHints(axes, shape, ids, self.shards, self.row, identity, self.block_size)


def shape_loader(options: ModelOptions) -> Callable[[], ModelShape]:
    @functools.cache
    def load() -> ModelShape:
        from kvcompress.connectors.transformers.loading import load_config

        if options.model.endswith(".gguf"):
            raise UsageError("--model is the Transformers model that the GGUF file was made from: a hub name or folder")
        return ModelShape.of(load_config(options))

    return load


def _option(name: str, kind: Any, text: str, **settings: Any) -> inspect.Parameter:
    option = Option(f"--{name.replace('_', '-')}", help=text, rich_help_panel="Other programs' dumps", **settings)
    default = False if kind is bool else None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


_SHARED = [
    _option("layout", str | None, "The tensors' axes, such as heads,tokens,dim or tokens,heads,dim.", metavar="AXES"),
    _option("shards", bool, "The dumps are one cache's ranks, in the order of the numbers in their names."),
    _option("token_ids", Path | None, "Ids for a cache without them: JSON, numbers in text, or a tensor's file."),
    _option("row", int | None, "Only this sequence of a batch, counted from 0.", min=0),
    _option("block_size", int | None, "For a folder that vLLM's example connector wrote on a CPU.", min=0),
]
_MODEL = _option("model", str | None, "A hub name or a folder. Only its config is read, for the cache's shape.")

ModelIdentity = Annotated[
    str | None,
    Option(
        "--model-id",
        help="For a cache that names no model: the 32 digits that `inspect` shows, or your own identity.",
        rich_help_panel="Other programs' dumps",
    ),
]


def with_dump_options(command: Command) -> Command:
    """Replaces a command's parameter `reading` with those options. One that takes a model shares its `--model`."""
    own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "reading"]
    takes_model = own[0].annotation is ModelOptions
    parameters = [*own, *_SHARED, *([] if takes_model else [_MODEL])]

    @functools.wraps(command)
    def run(*first: ModelOptions, **given: Any) -> None:
        model = first[0] if takes_model else ModelOptions(given.pop("model") or "")
        chosen = {parameter.name: given.pop(parameter.name) for parameter in _SHARED}
        command(*first, reading=DumpOptions(**chosen, model=model if model.model else None), **given)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
