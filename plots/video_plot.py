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
    curves, speedups = read("video_curves"), split(read("video_speedups"), "method")
    points = split(curves, "topk")
    figure = Figure(figsize=(7.5, 4.6), layout="constrained")
    axes = figure.add_subplot(xscale="log", ylabel="Modelled speed-up over dense, gfx942 cycles")
    for method, (label, colour, line) in METHODS.items():
        errors = [geometric_mean(column(rows, method)) for rows in points.values()]
        axes.plot(errors, column(speedups[method,], "speedup"), line, color=colour, label=label)
        print(method, *(f"{error:.3f}" for error in errors))
    axes.set_title("V-JEPA 2's encoder at 8192 tokens, with 50%, 30% and 10% kept")
    axes.set_xlabel("Measured relative L1 error of a layer")
    axes.set_ylim(bottom=1)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(HERE / "video.png", dpi=110)
    for key, rows in split(curves, "topk", "clip").items():
        ours, theirs = (geometric_mean(column(rows, name)) for name in ("regrouped", "spargeattn"))
        print(*key, f"{ours / theirs:.2f} of SpargeAttn's error")


if __name__ == "__main__":
    main()
