"""Size against KL, from the yardstick's output. A line `# NAME` puts the codecs that follow it on one curve.

judge.py CODEC... > scores.txt; python benchmarks/plot_codecs.py scores.txt -o docs/codecs.svg
"""

import argparse
import re
from collections import defaultdict
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, NullFormatter

_SCORE = re.compile(r"(\S+): ([\d.]+)x, .* KL ([\d.]+)")


def read_curves(text: str) -> dict[str, list[tuple[float, float]]]:
    curves, heading = defaultdict(list), None
    for line in text.splitlines():
        if line.startswith("#"):
            heading = line.lstrip("# ")
        elif score := _SCORE.match(line):
            curves[heading or score[1].partition(":")[0]].append((float(score[2]), float(score[3])))
    return curves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scores", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    arguments = parser.parse_args()

    figure = Figure((7.5, 4.6), layout="constrained")
    axes = figure.subplots()
    for (name, points), marker in zip(read_curves(arguments.scores.read_text()).items(), "osD^vP*Xhp<>", strict=False):
        if lossy := sorted(point for point in points if point[1] > 0):
            axes.plot(*zip(*lossy, strict=True), marker=marker, label=name)
        else:
            axes.axvline(
                points[0][0], color="grey", linestyle=":" if marker in "oD^P*h<" else "--", label=f"{name} (exact)"
            )
    axes.set(
        xscale="log", yscale="log", xlabel="Times smaller than bfloat16", ylabel="KL, in nats a token (lower is better)"
    )
    axes.set_xticks([1, 2, 5, 10, 20, 50, 100])
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FormatStrFormatter("%g"))
        axis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right", ncols=2, fontsize="small")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "codecs"}):
        figure.savefig(arguments.output, metadata={"Date": None} if arguments.output.suffix == ".svg" else None)


if __name__ == "__main__":
    main()
