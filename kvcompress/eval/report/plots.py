"""Quality against size, and the needle's grid."""

import io
import warnings
from collections import defaultdict
from itertools import cycle
from statistics import fmean

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from kvcompress.core.display import printable
from kvcompress.eval.bootstrap import LEVEL
from kvcompress.eval.metrics import retrieved
from kvcompress.eval.report.wording import main_figure, title_of
from kvcompress.eval.results import CodecSummary, Difference, Evaluation

# A dollar sign in a codec's name is text, and equal results give equal files.
_STYLE = {"text.parse_math": False, "svg.hashsalt": "kvcompress"}
_GRIDS_A_ROW = 4


def draw(result: Evaluation) -> dict[str, bytes]:
    """Each plot as PNG and as SVG, by file name."""
    files = {}
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figures = {"quality": _quality(result)} | ({"needle": _grids(result)} if result.outcomes[0].cell else {})
        for name, figure in figures.items():
            for kind in ("png", "svg"):
                buffer = io.BytesIO()
                figure.savefig(buffer, format=kind, dpi=150, metadata={"Date": None} if kind == "svg" else None)
                files[f"{name}.{kind}"] = buffer.getvalue()
    return files


def _quality(result: Evaluation) -> Figure:
    figure, main, (first, *others) = Figure((11, 4.4), layout="constrained"), main_figure(result), result.summaries
    left, right = figure.subplots(1, 2, sharex=True)
    base = first.scores.get(main, first.perplexity)
    left.axhline(base, color="grey", linestyle="--", linewidth=1, label="uncompressed")
    for number, (row, marker) in enumerate(zip(others, cycle("osD^vP*X<>h"))):
        _point(left, row, base, row.differences[main], f"C{number % 10}", marker)
        if row.kl:
            _point(right, row, 0, row.differences["kl"], f"C{number % 10}", marker)
    left.set(
        ylabel=printable(title_of(main)), xscale="log", xlim=(0.9, 1.4 * max(row.ratio for row in result.summaries))
    )
    right.set(ylabel="KL from the uncompressed run (nats a token)")
    if any(row.kl for row in others):
        right.set_yscale("log")
        right.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        right.yaxis.set_major_formatter(FormatStrFormatter("%g"))
        right.yaxis.set_minor_formatter(NullFormatter())
    for axes in (left, right):
        axes.set_xlabel(f"Times smaller than {result.settings['cache_dtype']}")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
    bars = "too few contexts for intervals" if first.differences["kl"].low is None else f"{LEVEL:.0%} paired intervals"
    model, counts = printable(result.settings["model"].rstrip("/").rpartition("/")[2]), result.counts
    size = f"{counts['questions']} questions, " * bool(result.metrics) + f"{counts['contexts']} contexts"
    figure.suptitle(
        f"{model}: {size} of about {counts['context_tokens'] // counts['contexts']} tokens; {bars}", fontsize=11
    )
    figure.legend(*left.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def _point(axes: Axes, row: CodecSummary, base: float, change: Difference, colour: str, marker: str) -> None:
    label = (
        printable(row.codec if len(row.codec) <= 36 else f"...{row.codec[-33:]}") + " (estimated size)" * row.estimated
    )
    face = "none" if row.estimated else colour
    # A label that begins with an underscore would be left out of the legend.
    axes.plot(row.ratio, base + change.value, marker, color=colour, markerfacecolor=face, label=f" {label}")
    if change.low is not None and change.high is not None:
        axes.vlines(row.ratio, base + change.low, base + change.high, color=colour, linewidth=1.2)


def _grids(result: Evaluation) -> Figure:
    cells = [outcome.cell for outcome in result.outcomes if outcome.cell]
    lengths, depths = (sorted(set(values)) for values in zip(*cells, strict=True))
    columns = min(len(result.entries), _GRIDS_A_ROW)
    rows, size = -(-len(result.entries) // columns), (1.3 + 0.55 * max(len(lengths), 3), 1.2 + 0.4 * len(depths))
    figure = Figure((columns * size[0] + 1, rows * size[1]), layout="constrained")
    for number, entry in enumerate(result.entries):
        found = defaultdict(list)
        for outcome in result.outcomes:
            found[outcome.cell].append(100 * retrieved(outcome.answers[number][0].text, outcome.questions[0].answers))
        grid = [[fmean(found.get((length, depth), [float("nan")])) for length in lengths] for depth in depths]
        axes = figure.add_subplot(rows, columns, number + 1)
        image = axes.imshow(grid, vmin=0, vmax=100, cmap="viridis", aspect="auto")
        for y, line in enumerate(grid):
            for x, share in enumerate(line):
                text = "" if share != share else f"{share:.0f}"
                axes.text(x, y, text, ha="center", va="center", color="black" if share > 60 else "white", fontsize=9)
        axes.set_xticks(range(len(lengths)), list(map(str, lengths)))
        axes.set_yticks(range(len(depths)), [f"{depth:.0%}" for depth in depths])
        axes.set(xlabel="Tokens", ylabel="Depth")
        axes.set_title(printable(entry.codec[-30:]), fontsize=10)
    figure.colorbar(image, ax=figure.axes, label="Retrieved (%)")
    return figure
