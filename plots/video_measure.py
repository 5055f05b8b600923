"""Measure regrouping on V-JEPA 2's encoder, and write video_{curves,layers,models}.csv.

Only bigbuckbunny.mp4 chose constants, and it is not among these clips. bikes.mp4 showed that local
heads need their own order.
"""

import statistics
from collections.abc import Iterator

import torch
from _models import Layer, Row, dense, sample_clip, video_features, write
from _video_curve import errors_at
from accuracy_measure import errors, predict
from tqdm import tqdm

import sparge_rocm
from sparge_rocm import SpargeConfig
from sparge_rocm.cli._capture import DEFAULT_VIDEO_MODEL, capture_video

CLIPS = ("bikes", "carphone_pristine")
CURVE_LAYERS = (2, 10, 18)
TOPK = 0.3
MIDDLE_LAYER, LONG_TOKENS = 11, 32768
CONFIGS = {"default": SpargeConfig(), "regroup=False": SpargeConfig(regroup=False)}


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


def layer_errors(clip: str, layer: Layer) -> Iterator[Row]:
    where: Row = {"clip": clip, "tokens": layer.q.shape[2], "layer": layer.depth}
    exact = dense(layer)
    for name, config in CONFIGS.items():
        out, density = sparse(layer, config)
        yield {**where, "config": name, "density": density, **errors(out, exact)}


def measure(clip: str, tables: dict[str, list[Row]]) -> None:
    def observed(layer: Layer) -> torch.Tensor:
        if layer.depth in CURVE_LAYERS:
            wide = layer._replace(q=layer.q.float(), k=layer.k.float(), v=layer.v.float())
            tables["curves"].append({"clip": clip, "layer": layer.depth, **errors_at(wide, TOPK)})
        if layer.depth == MIDDLE_LAYER:
            tables["layers"] += layer_errors(clip, layer)
        return dense(layer)

    exact = video_features(clip, observed)
    for name, config in CONFIGS.items():
        tables["models"].append({"clip": clip, "config": name, **encoder(clip, config, exact)})
    _, long = capture_video(DEFAULT_VIDEO_MODEL, sample_clip(clip), MIDDLE_LAYER, LONG_TOKENS)
    q, k, v = (x.bfloat16() for x in (long["q"], long["k"], long["v"]))
    tables["layers"] += layer_errors(clip, Layer(MIDDLE_LAYER, q, k, v, False))


def main() -> None:
    tables: dict[str, list[Row]] = {"curves": [], "layers": [], "models": []}
    for clip in tqdm(CLIPS):
        measure(clip, tables)
        for name, rows in tables.items():
            write(f"video_{name}", rows)


if __name__ == "__main__":
    main()
