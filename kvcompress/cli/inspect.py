import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from kvcompress.cli.options import Json
from kvcompress.core.display import plain, readable_size, show, table


def inspect(
    file: Annotated[Path, Argument(help="A .kvc file, a dump or a profile.")],
    as_json: Json = False,
) -> None:
    """Describe a file. A .kvc file's checksums are verified too."""
    from kvcompress.cli.descriptions import describe

    facts = describe(file)
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    tables = {name: facts.pop(name) for name in ("layers", "curve") if facts.get(name)}
    for name, value in facts.items():
        text = readable_size(value) if name.endswith("_bytes") else _text(value)
        show(f"{name.removesuffix('_bytes').replace('_', ' ') + ':':<16}{text}")
    for rows in tables.values():
        shown = table(*rows[0])
        for row in rows:
            shown.add_row(*(plain(_text(value)) for value in row.values()))
        show("", shown)


def _text(value: Any) -> str:
    match value:
        case None:
            return "none"
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:.4g}"
        case list():
            return "; ".join(map(_text, value))
        case dict():
            return ", ".join(f"{name.replace('_', ' ')} {_text(item)}" for name, item in value.items())
    return str(value)
