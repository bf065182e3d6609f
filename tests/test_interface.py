"""Programs written against a release must keep working, so every public name, argument and option is pinned.

`python tests/test_interface.py > tests/golden/interface.txt` records additions. A released line may only gain optional
arguments at its end.
"""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path

import typer

from kvcompress import Profile
from kvcompress.cli import app
from kvcompress.codecs.registry import _CODECS
from kvcompress.connectors.vllm import transfer_config
from kvcompress.connectors.vllm.settings import Settings
from kvcompress.core.layout import LayerLayout, Layout
from kvcompress.storage.stats import StoreStats, TierStats
from kvcompress.storage.tier import Tier

ROOT = Path(__file__).parents[1]
MANUAL = "".join((ROOT / "docs" / name).read_text() for name in ("api.md", "contributing.md"))
DOCUMENTED = set(re.findall(r"`(\w+)`", MANUAL))
MODULES = ["kvcompress", "kvcompress.research", "kvcompress.connectors.paged", "kvcompress.eval.tasks"]
ELSEWHERE = [Tier, Layout, LayerLayout, StoreStats, TierStats, transfer_config]


def arguments(function):
    def plain(parameter):
        is_simple = (
            isinstance(parameter.default, int | float | str | tuple | None) or parameter.default is parameter.empty
        )
        return parameter.replace(annotation=parameter.empty, default=parameter.default if is_simple else ...)

    return str(inspect.Signature([plain(found) for found in inspect.signature(function).parameters.values()]))


def lines_of(name, thing):
    if inspect.isclass(thing) and issubclass(thing, Exception):
        yield f"{name}: {', '.join(base.__name__ for base in thing.__bases__)}"
    elif inspect.isclass(thing):
        yield name + ("" if thing is Profile else arguments(thing))  # it is only ever loaded or calibrated
        fields = {field.name for field in dataclasses.fields(thing)} if dataclasses.is_dataclass(thing) else set()
        for member, value in vars(thing).items():
            if member in DOCUMENTED and member not in fields:
                is_method = inspect.isfunction(value) or isinstance(value, classmethod | staticmethod)
                yield f"{name}.{member}{arguments(getattr(thing, member)) if is_method else ''}"
    else:
        yield name + (arguments(thing) if callable(thing) else "")


def command_lines(name, command):
    for number, parameter in enumerate(command.params):
        spelling = " ".join(parameter.opts) if parameter.param_type_name == "option" else f"argument {number + 1}"
        yield f"{name} {spelling}{' (required)' * parameter.required}"
    yield name
    for word, inner in getattr(command, "commands", {}).items():
        yield from command_lines(f"{name} {word}", inner)


def interface():
    for module in map(import_module, MODULES):
        for name in module.__all__:
            yield from lines_of(f"{module.__name__}.{name}", getattr(module, name))
    for thing in ELSEWHERE:
        yield from lines_of(f"{thing.__module__}.{thing.__name__}", thing)
    yield from command_lines("$ kvcompress", typer.main.get_command(app))
    yield from (f"vLLM's extra config: {field}" for field in Settings.__struct_fields__)
    for name in _CODECS.names():
        yield f"codec {name}{arguments(_CODECS.find(name).settings_type)}"


def test_the_interface_is_the_recorded_one():
    assert sorted(interface()) == (ROOT / "tests" / "golden" / "interface.txt").read_text().splitlines()


def test_every_public_name_is_in_the_manual():
    assert {name for module in MODULES for name in import_module(module).__all__} <= DOCUMENTED


if __name__ == "__main__":
    print(*sorted(interface()), sep="\n")
