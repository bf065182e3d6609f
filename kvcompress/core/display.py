"""Text for a terminal. What comes from files or models is shown as text, never as markup or control codes."""

import json
import re
import sys

import msgspec
from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PIPE_WIDTH = 120


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def plain(text: str) -> Text:
    return Text(printable(text))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def readable_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def table(*headings: str, numbers_from: int | None = None) -> Table:
    """Columns from `numbers_from` on are aligned to the right."""
    first_number = len(headings) if numbers_from is None else numbers_from
    columns = (
        Column(plain(heading), justify="right" if number >= first_number else "left", overflow="fold")
        for number, heading in enumerate(headings)
    )
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)


def table_of(rows: list[list[str]], numbers_from: int | None = None) -> Table:
    """The first row has the headings."""
    shown = table(*rows[0], numbers_from=numbers_from)
    for row in rows[1:]:
        shown.add_row(*map(plain, row))
    return shown


def show(*items: RenderableType) -> None:
    """Prints results, on standard output."""
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, _PIPE_WIDTH)
    for item in items:
        if isinstance(item, str):
            console.print(plain(item), soft_wrap=True)
        else:
            console.print(item)


def show_json(facts: object) -> None:
    """One object, in ASCII so that any locale carries it: indented on a terminal, and on one line in a pipe."""
    # JSON has no NaN or infinity, so those become null.
    finite = json.loads(json.dumps(msgspec.to_builtins(facts)), parse_constant=lambda _: None)
    print(json.dumps(finite, indent=2 if sys.stdout.isatty() else None))
