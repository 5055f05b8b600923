"""Draw the training chart from a CSV file written by `sparge-rocm bench --patterns`.

usage: python plots/training.py [CSV] [--out DIRECTORY]
"""

import argparse
import csv
import textwrap
from pathlib import Path

from matplotlib.axes import Axes
from speed import HERE, Row, grouped, panels

METHODS = {
    "sparge": ("sparge_rocm", "C0"),
    "sparge deterministic": ("sparge_rocm, deterministic", "lightsteelblue"),
    "flex": ("FlexAttention", "dimgray"),
    "dense": ("dense", "black"),
}
PANELS = {("backward", "backward"): "attn: backward", ("ranges", "both"): "range_attn: both passes"}
BAR = 0.2


def draw(axes: Axes, rows: list[Row]) -> None:
    cases, labelled = grouped(rows, lambda row: row["case"]), set()
    for place, case in enumerate(cases.values()):
        for i, row in enumerate(case):
            label, colour = METHODS.get(row["method"], METHODS["dense"])
            x, rate = place + BAR * (i - (len(case) - 1) / 2), float(row["tflops"])
            bars = axes.bar(x, rate, BAR, color=colour, label=None if label in labelled else label)
            axes.bar_label(bars, [f"{float(row['ms']):.1f}\nms"], fontsize=7)
            labelled.add(label)
    axes.set_xticks(range(len(cases)), [textwrap.fill(case, 26) for case in cases], fontsize=8)
    axes.set(ylabel="TFLOP/s on kept cells")
    axes.margins(y=0.3)
    axes.legend(fontsize=8, ncols=2, loc="upper left")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?", type=Path, default=HERE / "patterns.csv")
    parser.add_argument("--out", type=Path, default=HERE)
    args = parser.parse_args()
    rows = csv.DictReader(args.csv.read_text().splitlines())
    charts = grouped(rows, lambda row: PANELS.get((row["suite"], row["passes"]), ""))
    charts.pop("", None)
    if not charts:
        parser.error(f"{args.csv} has no rows of the suites backward and ranges")
    figure, axes = panels(len(charts))
    for panel, (title, measured) in zip(axes, charts.items(), strict=True):
        draw(panel, measured)
        panel.set_title(f"{title}\n{measured[0]['device']}")
    figure.savefig(args.out / "training.png", dpi=120)
    print(args.out / "training.png")


if __name__ == "__main__":
    main()
