"""Model the dispatch of real block masks: write placement.csv and print its summary."""

import contextlib
import csv
import functools
import itertools
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from _dispatch import UNITS, dispatch
from _models import Attention, Layer, dense, dino_features, smollm_losses
from _row_orders import by_heads, by_length, walks
from tqdm import tqdm

import sparge_rocm
from sparge_rocm import SpargeConfig
from sparge_rocm._core.device import Chip
from sparge_rocm._core.util import cdiv

Model = Callable[[Attention], torch.Tensor]

# The width of a class of lengths was chosen on layer 3 of each.
MODELS: dict[str, tuple[Model, tuple[int, ...]]] = {
    "SmolLM2 8k": (functools.partial(smollm_losses, "manual"), (11, 19, 27)),
    "DINOv2 6k": (functools.partial(dino_features, "coffee"), (7, 11)),
    "DINOv2 16k": (functools.partial(dino_features, "coffee", pixels=1792), (7,)),
}
CDFS = (0.9, 0.98)
HEADS = (9, 12, 24, 40)
XCDS = (8, 6)


class Row(NamedTuple):
    model: str
    layer: int
    cdf: float
    heads: int
    xcds: int
    order: str
    balance: float
    makespan: float
    l2_hits: float


def layers_of(model: Model, depths: tuple[int, ...]) -> list[Layer]:
    layers = []

    def observed(layer: Layer) -> torch.Tensor:
        if layer.depth in depths:
            layers.append(layer)
        if len(layers) == len(depths):
            raise StopIteration
        return dense(layer)

    with contextlib.suppress(StopIteration):
        model(observed)
    return layers


def resampled(mask: torch.Tensor, group: int, heads: int) -> torch.Tensor:
    """Draws whole GQA groups, unless the layer has so many heads itself."""
    if len(mask) == heads:
        return mask
    groups, generator = mask.unflatten(0, (-1, group)), torch.Generator().manual_seed(heads)
    drawn = torch.randint(len(groups), [cdiv(heads, group)], generator=generator)
    return groups[drawn].flatten(0, 1)[:heads]


def compare(model: str, layer: Layer, cdf: float) -> Iterator[Row]:
    config = SpargeConfig(cdf=cdf, predictor="probe", fill=True, min_tokens=0)
    own = sparge_rocm.predict(layer.q, layer.k, is_causal=layer.causal, config=config).to_mask()[0]
    group = layer.q.shape[1] // layer.k.shape[1]
    for heads, xcds in itertools.product(HEADS, XCDS):
        mask = resampled(own, group, heads)
        rows = walks(mask, layer.causal, group)
        orders = {
            "heads": by_heads(heads, mask.shape[1], xcds),
            "length": by_length(mask, layer.causal, Chip(xcds, xcds * UNITS)),
        }
        for name, order in orders.items():
            outcome = dispatch([rows[row] for row in order], xcds)
            yield Row(model, layer.depth, cdf, heads, xcds, name, *(round(x, 3) for x in outcome))


def summarise(rows: list[Row]) -> None:
    print("By heads -> by length: the least balance, the mean makespan, the mean L2 hits")
    for xcds, model, heads in itertools.product(XCDS, MODELS, HEADS):
        chosen = [row for row in rows if (row.xcds, row.model, row.heads) == (xcds, model, heads)]
        cells = (
            " -> ".join(
                f"{combine(getattr(row, field) for row in chosen if row.order == order):.2f}"
                for order in ("heads", "length")
            )
            for field, combine in (
                ("balance", min),
                ("makespan", statistics.fmean),
                ("l2_hits", statistics.fmean),
            )
        )
        print(f"{xcds} XCDs", f"{model:10}", f"{heads:2} heads", *cells, sep=" | ")


def main() -> None:
    rows = [
        row
        for model in tqdm(MODELS)
        for layer, cdf in itertools.product(layers_of(*MODELS[model]), CDFS)
        for row in compare(model, layer, cdf)
    ]
    with Path(__file__).with_suffix(".csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([Row._fields, *rows])
    summarise(rows)


if __name__ == "__main__":
    main()
