"""Programs written against a release must keep working, so every public name, argument and option is pinned.

`python tests/test_interface.py > tests/golden/interface.txt` records additions. A released line may only gain optional
arguments at its end.
"""

import inspect
import runpy
from pathlib import Path
from types import SimpleNamespace

import typer

from kvcompress import Profile
from kvcompress.cli import app
from kvcompress.codecs.registry import _CODECS
from kvcompress.connectors.vllm.settings import Settings

ROOT = Path(__file__).parents[1]
API = SimpleNamespace(**runpy.run_path(ROOT / "docs" / "make_api.py"))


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
        for member in API.MEMBERS.get(thing.__name__, "").split():
            value = vars(thing)[member]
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
    for module, name, thing in API.public_names():
        yield from lines_of(f"{module}.{name}", thing)
    yield from command_lines("$ kvcompress", typer.main.get_command(app))
    yield from (f"vLLM's extra config: {field}" for field in Settings.__struct_fields__)
    for name in _CODECS.names():
        yield f"codec {name}{arguments(_CODECS.find(name).settings_type)}"


def test_the_interface_is_the_recorded_one():
    assert sorted(interface()) == (ROOT / "tests" / "golden" / "interface.txt").read_text().splitlines()


def test_the_api_page_is_the_codes():
    assert API.PAGE.read_text() == API.page(), "run docs/make_api.py"


if __name__ == "__main__":
    print(*sorted(interface()), sep="\n")
