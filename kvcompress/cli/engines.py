"""The options that choose an engine, and pass the user's own arguments to vLLM."""

import json
from enum import StrEnum
from typing import Annotated, Any

from typer import Option

from kvcompress.core.errors import UsageError


class EngineName(StrEnum):
    transformers = "transformers"
    vllm = "vllm"


Engine = Annotated[EngineName, Option("--engine", help="What runs the model.", rich_help_panel="Engine")]
EngineArguments = Annotated[
    list[str] | None,
    Option(
        "--engine-arg",
        metavar="NAME=VALUE",
        help="An argument of vllm.LLM, such as tensor_parallel_size=4; repeats. The value is JSON, or else text.",
        rich_help_panel="Engine",
    ),
]


def parse_engine_arguments(engine: EngineName, given: list[str] | None) -> dict[str, Any]:
    if given and engine != EngineName.vllm:
        raise UsageError("--engine-arg is for --engine vllm")
    arguments: dict[str, Any] = {}
    for item in given or ():
        name, equals, text = item.partition("=")
        if not equals or not (name := name.strip().lstrip("-").replace("-", "_")) or name in arguments:
            raise UsageError(f"the engine argument {item!r} must be NAME=VALUE, and each name may be given once")
        try:
            arguments[name] = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except ValueError as error:
            if text.lstrip().startswith(("{", "[")):
                raise UsageError(f"the engine argument {name} is not valid JSON: {error}") from None
            arguments[name] = text
    return arguments
