"""Works out what the axes of another program's tensors are, or says that it cannot."""

from collections.abc import Callable, Sequence
from itertools import permutations

from kvcompress.core.errors import InputError, MismatchError
from kvcompress.dumps.hints import AXES, Axes, DumpHints

Shape = tuple[int, ...]

# No known model has more KV heads in a layer, so a longer axis is the tokens'.
MOST_HEADS = 128

_ENDINGS = (("heads", "tokens", "dim"), ("tokens", "heads", "dim"))


def find_axes(shapes: Sequence[Shape], stacked: Axes, ids: Shape | None, hints: DumpHints, ranks: int = 1) -> Axes:
    """`stacked` has those of `layers` and `kv` that the names do not give, and `ids` is the token ids' shape."""
    shown = list(shapes[0])

    def sizes(axes: Axes, name: str) -> set[int]:
        return {shape[axes.index(name)] for shape in shapes} if name in axes else {1}

    found = [axes for ending in ([hints.axes] if hints.axes else _ENDINGS) for axes in _orders(shapes, stacked, ending)]
    if not found:
        wanted = ",".join(hints.axes or (*stacked, *_ENDINGS[0]))
        kv = " (kv being 2)" * ("kv" in stacked)
        raise InputError(f"a tensor has the shape {shown}, which is not {wanted}{kv}, with or without a batch axis")

    def prefer(fits: Callable[[Axes], bool]) -> None:
        found[:] = list(filter(fits, found)) or found

    if not hints.axes:
        if hints.model:
            model = hints.model()
            found = [axes for axes in found if all(model.total_heads(n, ranks) for n in sizes(axes, "heads"))]
            if not found:
                raise MismatchError(
                    f"a tensor has the shape {shown}{f' in each of {ranks} shards' * (ranks > 1)}, but the model has "
                    f"{model.heads[0]} KV heads; give all of a cache's rank files with --shards, or give --layout"
                )
        prefer(lambda axes: min(sizes(axes, "heads")) > 0 and max(sizes(axes, "heads")) <= MOST_HEADS)
    if len(found) > 1 and "layers" in stacked:
        prefer(lambda axes: sizes(axes, "layers") != {1})
        if hints.model:
            prefer(lambda axes: hints.model is not None and sizes(axes, "layers") == {hints.model().layers})
    if ids:
        prefer(lambda axes: max(sizes(axes, "tokens")) == ids[-1])
        prefer(lambda axes: sizes(axes, "batch") == {ids[0] if len(ids) > 1 else 1})

    # Orders that differ only in axes of size 1 read the same values.
    distinct = {tuple(name for name in axes if sizes(axes, name) != {1}): axes for axes in reversed(found)}
    choices = " or ".join(f"--layout {','.join(axes)}" for axes in reversed(distinct.values()))
    if len(distinct) > 1:
        other = "" if hints.model else ", or --model"
        raise InputError(f"the axes of a tensor shaped {shown} are ambiguous; give {choices}{other}")
    rows, heads, tokens = (max(sizes(found[0], name)) for name in ("batch", "heads", "tokens"))
    if not hints.axes and (rows > max(tokens, 1) or (heads > MOST_HEADS and not hints.model)):
        raise InputError(f"the axes of a tensor shaped {shown} are in no usual order; name them, as in {choices}")
    return found[0]


def _orders(shapes: Sequence[Shape], stacked: Axes, ending: Axes) -> list[Axes]:
    """The ways to put the other axes before `ending`."""
    leading = [name for name in stacked if name not in ending]
    if "batch" not in ending and len(shapes[0]) > len(leading) + len(ending):
        leading.append("batch")
    if len(leading) + len(ending) != len(shapes[0]) or set(AXES[:2]) & set(ending) - set(stacked):
        return []
    orders = [(*order, *ending) for order in permutations(leading)]
    orders = [axes for axes in orders if "kv" not in axes or all(shape[axes.index("kv")] == 2 for shape in shapes)]
    if {"layers", "kv"} <= set(leading):
        # Where both fit, as with two layers, a stack is [layers, 2, ...] by definition.
        usual = [axes for axes in orders if axes.index("layers") < axes.index("kv")]
        return usual or orders
    return orders
