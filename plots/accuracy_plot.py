"""Draw error against density from accuracy_curves.csv, and print the figures that the docs give."""

import csv
from pathlib import Path
from statistics import fmean, geometric_mean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

Row = dict[str, str]

HERE = Path(__file__).parent
RULES = {  # column: label, colour
    "spargeattn": ("SpargeAttn's rule", "tab:orange"),
    "probe": ("probe, no fill", "tab:gray"),
    "probe_fill": ("probe + fill", "tab:blue"),
}
ROW_ERRORS = ("row_median", "row_p99", "row_worst", "worst_head_share")


def read(name: str) -> list[Row]:
    with (HERE / f"{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def split(rows: list[Row], *columns: str) -> dict[tuple[str, ...], list[Row]]:
    groups: dict[tuple[str, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[name] for name in columns), []).append(row)
    return groups


def column(rows: list[Row], name: str) -> list[float]:
    return [float(row[name]) for row in rows]


def draw_layer(axes: Axes, curves: list[Row], defaults: list[Row]) -> None:
    """A point is the geometric mean of the error over the model's inputs."""
    points = split(curves, "topk").values()
    densities = [fmean(column(point, "density")) for point in points]
    for rule, (label, colour) in RULES.items():
        errors = [geometric_mean(column(point, rule)) for point in points]
        axes.semilogy(densities, errors, ".-", color=colour, label=label)
    default = fmean(column(defaults, "density")), geometric_mean(column(defaults, "l1"))
    axes.plot(*default, "k*", markersize=10, label="default")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)


def draw(curves: list[Row], layers: list[Row]) -> None:
    figure = Figure(figsize=(10, 6), layout="constrained")
    defaults = split(layers, "model", "layer")
    for place, (key, rows) in enumerate(split(curves, "model", "layer").items(), 1):
        axes = figure.add_subplot(2, 3, place, title="{}, layer {}".format(*key))
        draw_layer(axes, rows, defaults[key])
    figure.supxlabel("Kept blocks / visible blocks")
    figure.supylabel("Relative L1 error")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(HERE / "accuracy.png", dpi=110)


def summarise(curves: list[Row], layers: list[Row]) -> None:
    for (model, topk), rows in split(curves, "model", "topk").items():
        theirs, probe, both = (geometric_mean(column(rows, rule)) for rule in RULES)
        print(f"{model}, topk={topk}: probe {probe / theirs:.2f}, with fill {both / theirs:.2f}")
    for key, rows in split(layers, "model", "input").items():
        errors, density = column(rows, "l1"), fmean(column(rows, "density"))
        print(*key, f"kept {density:.2f}, mean L1 {fmean(errors):.3f}, worst {max(errors):.3f}")
        median, p99, worst, share = (column(rows, name) for name in ROW_ERRORS)
        print(
            f"  rows: median {fmean(median):.4f} and 99th percentile {fmean(p99):.3f} on average, "
            f"99th percentile up to {max(p99):.3f}, worst {max(worst):.2f}, "
            f"up to {max(share):.1%} of a head's far off"
        )


if __name__ == "__main__":
    tables = read("accuracy_curves"), read("accuracy_layers")
    draw(*tables)
    summarise(*tables)
