"""Draw the speed charts from CSV files written by `sparge-rocm bench` and modelled.py.

usage: python plots/speed.py [CSV ...] [--out DIRECTORY]
"""

import argparse
import csv
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Row = dict[str, str]

HERE = Path(__file__).parent
PLAIN = {
    "predictor": "mean",
    "fill": "False",
    "quant": "none",
    "pv_skip": "none",
    "pipeline": "vsa",
    "block_m": "128",
}
STAGES = {"ms_pool": "pool and quantise", "ms_select": "score and select", "ms_attend": "attend"}


def read(path: Path) -> list[Row]:
    return list(csv.DictReader(path.read_text().splitlines()))


def modes(row: Row) -> str:
    changed = [f"{name}={row[name]}" for name, plain in PLAIN.items() if row[name] != plain]
    return ", ".join(changed)


def label(row: Row) -> str:
    if row["method"] == "flex":
        return "FlexAttention, same maps, no prediction"
    if row["method"] == "aiter":
        return f"aiter {row['backend']}, {row['quant']}, no prediction"
    return f"sparge_rocm, {modes(row) or row['dtype']}"


def title(row: Row) -> str:
    shape = f"b={row['batch']} h={row['heads']} s={row['tokens']} d={row['head_dim']}"
    causal = ", causal" if row["causal"] == "True" else ""
    return f"{row['data']}, {shape}{causal}\n{row['device']}"


def grouped(rows: Iterable[Row], key: Callable[[Row], str]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def sparsity(row: Row) -> float:
    return 1 - float(row["density"])


def draw_sparsity(axes: Axes, rows: list[Row]) -> None:
    """Speed-up of every sparse method, over the dense line."""
    dense = min((r for r in rows if r["method"] == "dense"), key=lambda r: float(r["ms"]))
    curves = grouped((r for r in rows if r["method"] != "dense"), label)
    draw_speedups(axes, curves, f"dense ({dense['backend']})")
    axes.set(ylabel="speed-up over dense", title=title(rows[0]))


def draw_speedups(axes: Axes, curves: dict[str, list[Row]], dense: str) -> None:
    for name, curve in curves.items():
        points = np.array(sorted((sparsity(row), float(row["speedup"])) for row in curve))
        colour = "dimgray" if name.startswith("Flex") else None
        axes.plot(*points.T, "o-", markersize=4, color=colour, label=name)
    axes.axhline(1, color="black", linewidth=1, label=dense)
    axes.grid(alpha=0.3)
    kept = np.linspace(min(float(r["density"]) for rows in curves.values() for r in rows), 1, 200)
    axes.plot(1 - kept, 1 / kept, ":", color="black", label="ideal, 1 / kept")
    ticks = [tick for tick in (1, 1.5, 2, 3, 4, 6, 8, 10, 15, 20) if tick < 1.3 / kept[0]]
    axes.set(xlabel="sparsity: share of the visible blocks dropped", yscale="log")
    axes.set_yticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.legend(fontsize=8)


def panels(count: int) -> tuple[Figure, list[Axes]]:
    figure, axes = plt.subplots(1, count, figsize=(6 * count, 4.4), layout="constrained")
    return figure, list(np.atleast_1d(axes))


def speedup(rows: list[Row]) -> Figure | None:
    cases = grouped((r for r in rows if r["suite"] in ("sparsity", "sweep")), title)
    if not cases:
        return None
    figure, axes = panels(len(cases))
    for panel, case in zip(axes, cases.values(), strict=True):
        draw_sparsity(panel, case)
    return figure


def modelled(rows: list[Row]) -> Figure | None:
    """gfx942 in the timing model, beside what was measured."""
    measured = [row for row in rows if row["suite"] == "sparsity"]
    if not measured:
        return None
    figure, (left, right) = panels(2)
    curves = grouped(read(HERE / "modelled.csv"), lambda r: f"probe and fill, quant={r['quant']}")
    draw_speedups(left, curves, "dense (AMD's assembly)")
    left.set_ylabel("dense cycles over ours, with prediction")
    left.set_title("MODELLED, not measured: gfx942\nCK kernels, bf16, s=16384 d=128")
    draw_sparsity(right, measured)
    right.set_title(f"Measured: {right.get_title()}")
    return figure


def stages(rows: list[Row]) -> Figure | None:
    timed = [r for r in rows if r["ms_attend"] and r["suite"] in ("sparsity", "probe", "sweep")]
    if not timed:
        return None
    timed = grouped(timed, title)[title(timed[0])]
    few = [row for row in timed if row["topk"] in ("0.1", "0.4")] or timed
    by_name = grouped(few, lambda r: f"kept {float(r['density']):.2f}, {modes(r) or r['dtype']}")
    named = {name: same[0] for name, same in by_name.items()}
    figure, axes = plt.subplots(figsize=(8, 1.6 + 0.32 * len(named)), layout="constrained")
    start = np.zeros(len(named))
    profiled = np.array([[float(row[column]) for row in named.values()] for column in STAGES])
    # The profiled run has its own clock speed, so it gives only the shares of the timed call.
    timed_ms = np.array([float(row["ms"]) for row in named.values()])
    for stage, times in zip(STAGES.values(), profiled / profiled.sum(0) * timed_ms, strict=True):
        axes.barh(list(named), times, left=start, label=stage)
        start += times
    axes.set(xlabel="ms: the call's time, split by its kernels' profile", title=title(timed[0]))
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=len(STAGES))
    return figure


def draw_skipping(axes: Axes, rows: list[Row], x: Callable[[Row], float]) -> None:
    """Speed-up of each mode over the same call with no PV-skip."""
    modes_by_name = grouped((r for r in rows if r["method"] == "sparge"), lambda r: r["pv_skip"])
    plain = {x(row): float(row["ms"]) for row in modes_by_name.pop("none")}
    for name, curve in modes_by_name.items():
        points = np.array(sorted((x(row), plain[x(row)] / float(row["ms"])) for row in curve))
        axes.plot(*points.T, "o-", markersize=4, label=f"pv_skip={name}")
    axes.axhline(1, color="black", linewidth=1, label="pv_skip=none")
    axes.set(ylabel="speed-up over no PV-skip")
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)


def pv_skip(rows: list[Row]) -> Figure | None:
    rows = [row for row in rows if row["suite"] == "pv-skip"]
    if not rows:
        return None
    # Each case starts with its dense row. The first sweeps the sparsity, the rest the weak tiles.
    second = [i for i, row in enumerate(rows) if row["backend"] == rows[0]["backend"]][1]
    figure, (left, right) = panels(2)
    draw_skipping(left, rows[:second], sparsity)
    left.set(xlabel="sparsity: share of the visible blocks dropped")
    left.set_title(f"a third of the kept tiles can skip\n{rows[0]['device']}")
    fixed = [row for row in rows if row["topk"] == "0.4"]
    draw_skipping(right, fixed, lambda row: float(row["skippable"]))
    right.set(xlabel="share of the kept tiles that can skip", title="40% of the blocks kept")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="*", type=Path, default=sorted(HERE.glob("hopper*.csv")))
    parser.add_argument("--out", type=Path, default=HERE)
    args = parser.parse_args()
    rows = [row for path in args.csv for row in read(path)]
    for chart in (speedup, modelled, stages, pv_skip):
        if figure := chart(rows):
            path = args.out / f"{chart.__name__}.png"
            figure.savefig(path, dpi=120)
            print(path)


if __name__ == "__main__":
    main()
