"""Draw which blocks were kept. Both functions take bool [B, H, Nq, Nk] maps."""

import io
import math
import shutil
import sys

import torch
import torch.nn.functional as F

_SHADES = "·░▒▓█"  # from dropped by every head to kept by every head
_ASCII_SHADES = ".:+*#"
_MOST_CELLS = 64
_MOST_PANELS = 12
_COLOURS = {"masked": "#ffffff", "skipped": "#dcdfe4", "kept": "#b5232b"}


def as_text(kept: torch.Tensor, visible: torch.Tensor) -> str:
    """All heads at once. A character is twice as tall as wide, so it covers twice the rows."""
    unicode = (getattr(sys.stdout, "encoding", None) or "").lower().startswith("utf")
    shades = _SHADES if unicode else _ASCII_SHADES
    width = max(1, min(_MOST_CELLS, shutil.get_terminal_size().columns - 2))
    step = math.ceil(max(kept.shape[2] / _MOST_CELLS, kept.shape[3] / width))

    def per_cell(blocks: torch.Tensor) -> torch.Tensor:
        totals = blocks.sum((0, 1))[None].float()
        return F.avg_pool2d(totals, (2 * step, step), ceil_mode=True, divisor_override=1)[0]

    def shade(share: float) -> str:
        if math.isnan(share):  # nothing is visible here
            return " "
        return shades[0 if share == 0 else 1 + math.floor(share * (len(shades) - 2))]

    shares = (per_cell(kept) / per_cell(visible)).tolist()
    rows = ["  " + "".join(map(shade, row)).rstrip() for row in shares]
    legend = f"Queries run down and keys across: {shades[0]} no head keeps it, {shades[-1]} all do"
    return "\n".join([legend, *rows])


def as_picture(kept: torch.Tensor, visible: torch.Tensor, title: str, kind: str) -> bytes:
    """One panel per head of the first batch item; evenly spaced heads if there are many."""
    from matplotlib.colors import ListedColormap
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    heads = range(0, kept.shape[1], math.ceil(kept.shape[1] / _MOST_PANELS))
    columns = math.ceil(math.sqrt(len(heads)))
    rows = math.ceil(len(heads) / columns)
    figure = Figure(figsize=(max(3 * columns, 7), 3 * rows + 1), layout="constrained")
    colours = ListedColormap(list(_COLOURS.values()))
    for panel, head in enumerate(heads, start=1):
        axes = figure.add_subplot(rows, columns, panel)
        states = visible[0, head].int() + kept[0, head].int()
        axes.imshow(states.numpy(), cmap=colours, vmin=0, vmax=2, interpolation="nearest")
        share = kept[0, head].sum() / visible[0, head].sum()
        axes.set_title(f"head {head}: {share:.0%} kept", fontsize="medium")
        axes.locator_params(integer=True, nbins=4, min_n_ticks=1)
        if panel > len(heads) - columns:
            axes.set_xlabel("key block")
        if (panel - 1) % columns == 0:
            axes.set_ylabel("query block")
    patches = [Patch(facecolor=c, edgecolor="grey", label=name) for name, c in _COLOURS.items()]
    figure.legend(handles=patches[::-1], loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(title, wrap=True, parse_math=False)
    file = io.BytesIO()
    figure.savefig(file, format=kind, dpi=110)
    return file.getvalue()
