from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from kvcompress.cli.dump_options import DumpOptions, with_dump_options
from kvcompress.cli.options import Json, Profile
from kvcompress.core.display import show, show_json, table_of
from kvcompress.core.errors import UsageError, prefixed
from kvcompress.core.progress import Advance, log, track_bytes

if TYPE_CHECKING:
    from kvcompress.core.cache import KVCache
    from kvcompress.core.difference import Difference


@with_dump_options
def compare(
    first: Annotated[Path, Argument(metavar="A", help="The reference: a .kvc file, a dump or a folder of shards.")],
    second: Annotated[Path, Argument(metavar="B", help="The cache whose error is measured.")],
    reading: DumpOptions,
    profile: Profile = None,
    as_json: Json = False,
) -> None:
    """Measure the error between two caches, layer by layer."""
    import numpy as np

    from kvcompress.cli.caches import blocks_in, open_source
    from kvcompress.core.difference import differences, require_comparable, total_of

    hints = reading.hints()
    if hints.shards and not (first.is_dir() or second.is_dir()):
        raise UsageError("--shards needs a folder of all ranks' files, as A or B")
    with (
        open_source(first, replace(hints, shards=hints.shards and first.is_dir())) as a,
        open_source(second, replace(hints, shards=hints.shards and second.is_dir())) as b,
    ):
        with prefixed(f"cannot compare {first} and {second}: "):
            require_comparable(a.layout, b.layout)
        same_ids = None if a.token_ids is None or b.token_ids is None else np.array_equal(a.token_ids, b.token_ids)
        if same_ids is False:
            log.warning("%s and %s are of different tokens.", first, second)
        if a.layout.model and b.layout.model and a.layout.model.digest != b.layout.model.digest:
            log.warning("They are from different models: %s and %s.", a.layout.model, b.layout.model)
        with track_bytes("Comparing", a.layout.nbytes) as advance:
            found = differences(_counted(blocks_in(a, profile), advance), blocks_in(b, profile))
    total = total_of(found.values())
    layers = [{"layer": index, "tensor": name, **_facts(difference)} for (index, name), difference in found.items()]
    facts = {"tokens": a.layout.tokens, "same_token_ids": same_ids, **_facts(total), "layers": layers}
    show_json(facts) if as_json else _show(facts)


def _counted(blocks: Iterator["KVCache"], advance: Advance) -> Iterator["KVCache"]:
    for block in blocks:
        yield block
        advance(block.nbytes)


def _facts(difference: "Difference") -> dict[str, Any]:
    return {name: getattr(difference, name) for name in ("identical", "error", "max_error", "non_finite")}


def _show(facts: dict[str, Any]) -> None:
    rows = [["layer", "tensor", "error", "largest difference"]]
    for row in (*facts["layers"], facts | {"layer": "all", "tensor": ""}):
        error = "identical" if row["identical"] else f"{100 * row['error']:.3g}%"
        rows.append([str(row["layer"]), row["tensor"], error, f"{row['max_error']:.3g}"])
    note = "Errors are relative to A, in root mean square."
    if facts["non_finite"]:
        note += f" They leave out {facts['non_finite']} values that differ and are NaN or infinite."
    show(table_of(rows, 2), "", "The values are identical, bit for bit." if facts["identical"] else note)
