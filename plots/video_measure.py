"""Measure regrouping on V-JEPA 2's encoder, and write video_*.csv. `video_plot.py` draws it.

Only bigbuckbunny.mp4 chose constants, and it is not among these clips. bikes.mp4 showed that local
heads need their own order.
"""

import contextlib
import dataclasses
import statistics
from collections.abc import Iterator

import torch
from _models import Layer, Row, dense, video_features, write
from accuracy_measure import attend, errors, predict, spargeattn_ranks
from comfy_kitchen.backends.eager.sol_attn import sol_attn
from tqdm import tqdm

import sparge_rocm
from sparge_rocm import BlockPattern, SpargeConfig
from sparge_rocm._core.util import relative_l1

CLIPS = ("bikes", "carphone_pristine")
CURVE_LAYERS = (2, 10, 18)
TOPKS = (0.1, 0.3, 0.5)
MIDDLE_LAYER, LONG_PIXELS = 11, 512
CONFIGS = {"default": SpargeConfig(), "regroup=False": SpargeConfig(regroup=False)}


class Finished(Exception):
    """Ends a forward pass."""


def curve(layer: Layer) -> Iterator[Row]:
    """SpargeAttn's rule gets as many blocks as ours. Sol-Attn gets its diagonal band on top."""
    q, k, v = (x.float() for x in layer[1:4])
    layer = layer._replace(q=q, k=k, v=v)
    exact, ranks = dense(layer), spargeattn_ranks(layer)
    for topk in TOPKS:
        config = SpargeConfig(topk=topk, regroup=True)
        ours = predict(layer, config)
        theirs = BlockPattern.from_mask(ranks < ours.to_mask().sum(-1, keepdim=True))
        heads = zip(*(x.transpose(1, 2).split(1, 2) for x in (q, k, v)), strict=True)
        sol = torch.cat([sol_attn(*head, topk_ratio=ours.density) for head in heads], 2)
        outputs = {
            "spargeattn": sparge_rocm.attn(q, k, v, pattern=theirs),
            "sol_attn": sol.transpose(1, 2),
            "in_order": attend(layer, dataclasses.replace(config, regroup=False)),
            "regrouped": sparge_rocm.attn(q, k, v, pattern=ours, fill=True),
        }
        row: Row = {"topk": topk, "density": ours.density}
        yield row | {name: relative_l1(out, exact) for name, out in outputs.items()}


def sparse(layer: Layer, config: SpargeConfig) -> tuple[torch.Tensor, float]:
    """`attn`'s output and density, from one prediction."""
    pattern = predict(layer, config)
    return sparge_rocm.attn(*layer[1:4], pattern=pattern, fill=True), pattern.density


def encoder(clip: str, config: SpargeConfig, exact: torch.Tensor) -> Row:
    """With every layer sparse."""
    densities = []

    def attention(layer: Layer) -> torch.Tensor:
        out, density = sparse(layer, config)
        densities.append(density)
        return out

    cosines = torch.cosine_similarity(video_features(clip, attention).double(), exact.double(), -1)
    return {
        "density": statistics.fmean(densities),
        "cosine": float(cosines.mean()),
        "cosine_p1": float(cosines.quantile(0.01)),
    }


def measure(clip: str, tables: dict[str, list[Row]]) -> None:
    def observed(layer: Layer) -> torch.Tensor:
        exact, tokens = dense(layer), layer.q.shape[2]
        where: Row = {"clip": clip, "tokens": tokens, "layer": layer.depth}
        if layer.depth in CURVE_LAYERS and tokens == 8192:
            tables["curves"] += [where | row for row in curve(layer)]
        for name, config in CONFIGS.items() if layer.depth == MIDDLE_LAYER else ():
            out, density = sparse(layer, config)
            setting: Row = {"config": name, "density": density}
            tables["layers"].append(where | setting | errors(out, exact))
        if layer.depth == MIDDLE_LAYER and tokens > 8192:
            raise Finished
        return exact

    exact = video_features(clip, observed)
    for name, config in CONFIGS.items():
        tables["models"].append({"clip": clip, "config": name, **encoder(clip, config, exact)})
    with contextlib.suppress(Finished):
        video_features(clip, observed, LONG_PIXELS)


def main() -> None:
    tables: dict[str, list[Row]] = {"curves": [], "layers": [], "models": []}
    for clip in tqdm(CLIPS):
        measure(clip, tables)
        for name, rows in tables.items():
            write(f"video_{name}", rows)


if __name__ == "__main__":
    main()
