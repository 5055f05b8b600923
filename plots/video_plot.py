"""Draw speed-up against error on V-JEPA 2, and print the figures that the docs give."""

from statistics import geometric_mean

from accuracy_plot import HERE, column, read, split
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

METHODS = {  # column: label, colour, line
    "regrouped": ("sparge_rocm, regrouped", "tab:blue", "o-"),
    "in_order": ("sparge_rocm, regroup=False", "tab:gray", ".-"),
    "sol_attn": ("Sol-Attn's error, at our kernels' speed", "tab:green", ".--"),
    "spargeattn": ("SpargeAttn's rule, on our kernels", "tab:orange", ".-"),
}


def main() -> None:
    measured, modelled = (split(read(name), "method") for name in ("video_gpu", "video_speedups"))
    (default,) = measured["default",]
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True, subplot_kw={"xscale": "log"})
    titles = ("gfx942, modelled cycles of the CK kernels", f"{default['device']}, over cuDNN")
    for axes, speedups, title in zip(panels, (modelled, measured), titles, strict=True):
        for method, (label, colour, line) in METHODS.items():
            points = column(measured[method,], "l1"), column(speedups[method,], "speedup")
            axes.plot(*points, line, color=colour, label=label)
        axes.set(title=title, xlabel="Measured relative L1 error")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
    point = float(default["l1"]), float(default["speedup"])
    panels[1].plot(*point, "*", color="tab:red", markersize=13, label="The default call")
    panels[1].legend()
    panels[0].set(ylabel="Speed-up over dense", ylim=(1, None))
    figure.suptitle("V-JEPA 2's middle layer at 32768 tokens, with 50%, 30%, 20% and 10% kept")
    figure.savefig(HERE / "video.png", dpi=110)
    for key, rows in split(read("video_curves"), "clip").items():
        ours, theirs = (geometric_mean(column(rows, name)) for name in ("regrouped", "spargeattn"))
        print(*key, f"{ours / theirs:.2f} of SpargeAttn's error")


if __name__ == "__main__":
    main()
