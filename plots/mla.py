"""Draw the sweep of `sparse_mla` from a CSV file written by `sparge-rocm bench --patterns mla`.

usage: python plots/mla.py [CSV] [--out DIRECTORY]
"""

import argparse
import csv
import re
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from speed import HERE, Row, grouped, panels

IN_A_GRAPH = ", in a graph"
TOPK = re.compile(r", top (\d+) of (\d+)")


def draw(axes: Axes, rows: list[Row], manner: str) -> None:
    for name, curve in grouped(rows, lambda r: r["method"].removesuffix(IN_A_GRAPH)).items():
        points = np.array(
            sorted((int(TOPK.findall(r["case"])[0][0]), float(r["tflops"])) for r in curve)
        )
        colour = None if name.startswith("sparge") else "dimgray"
        axes.plot(
            *points.T, "o-", markersize=4, color=colour, label=name.replace("sparge", "sparge_rocm")
        )
    case = TOPK.sub(r", \2 keys", rows[0]["case"])
    axes.set(xlabel="topk", ylabel="TFLOP/s on listed keys", xscale="log")
    axes.set(title=f"{case}\n{manner}, {rows[0]['device']}")
    axes.set_xticks(points[:, 0], [f"{topk:g}" for topk in points[:, 0]])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?", type=Path, default=HERE / "patterns.csv")
    parser.add_argument("--out", type=Path, default=HERE)
    args = parser.parse_args()
    rows = [
        r
        for r in csv.DictReader(args.csv.read_text().splitlines())
        if r["case"].startswith("sparse_mla")
    ]
    if not rows:
        parser.error(f"{args.csv} has no rows of the suite mla")
    manners = grouped(rows, lambda r: "in a graph" if r["method"].endswith(IN_A_GRAPH) else "eager")
    figure, axes = panels(len(manners))
    for panel, (manner, measured) in zip(axes, manners.items(), strict=True):
        panel.sharey(axes[0])
        draw(panel, measured, manner)
    figure.savefig(args.out / "mla.png", dpi=120)
    print(args.out / "mla.png")


if __name__ == "__main__":
    main()
