"""Measure what a token order gains on DINOv2: write token_order.csv and print its means."""

import csv
import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from _models import Layer, dense, dino_features
from tqdm import tqdm

import sparge_rocm
from sparge_rocm import SpargeConfig, TokenOrder
from sparge_rocm._core.util import relative_l1

PICTURES = ("coffee", "chelsea")
LAYERS = (3, 7, 11)
ORDERS = ("row-major", "hilbert", "tiles")
RULES = {
    "mean, topk=0.3": SpargeConfig(predictor="mean", fill=False, topk=0.3),
    "probe and fill, topk=0.3": SpargeConfig(topk=0.3, regroup=False),
    "default": SpargeConfig(min_tokens=0, regroup=False),
}


class Row(NamedTuple):
    picture: str
    layer: int
    rule: str
    order: str
    density: float
    l1: float


def compare(picture: str, layer: Layer, exact: torch.Tensor) -> Iterator[Row]:
    side = math.isqrt(layer.q.shape[2] - 1)  # the class token comes first
    orders = {
        "row-major": TokenOrder((side, side), "tiles", tile=(1, 1), text_before=1),
        "hilbert": TokenOrder((side, side), "hilbert", text_before=1),
        "tiles": TokenOrder((side, side), "tiles", text_before=1),
    }
    for name, order in orders.items():
        q, k, v = map(order.apply, (layer.q, layer.k, layer.v))
        for rule, config in RULES.items():
            density = sparge_rocm.predict(q, k, config=config).density
            error = relative_l1(order.undo(sparge_rocm.attn(q, k, v, config=config)), exact)
            yield Row(picture, layer.depth, rule, name, round(density, 4), round(error, 5))


def measure(picture: str) -> list[Row]:
    """Every layer gets the dense model's input, so errors do not pile up."""
    rows: list[Row] = []

    def observed(layer: Layer) -> torch.Tensor:
        exact = dense(layer)
        if layer.depth in LAYERS:
            rows.extend(compare(picture, layer, exact))
        return exact

    dino_features(picture, observed)
    return rows


def main() -> None:
    rows = [row for picture in tqdm(PICTURES) for row in measure(picture)]
    with Path(__file__).with_suffix(".csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([Row._fields, *rows])
    for rule in RULES:
        for order in ORDERS:
            chosen = [row for row in rows if (row.rule, row.order) == (rule, order)]
            density = statistics.fmean(row.density for row in chosen)
            error = statistics.geometric_mean(row.l1 for row in chosen)
            print(f"{rule:26}{order:11}density {density:.1%}  relative L1 {error:.4f}")


if __name__ == "__main__":
    main()
