"""Measure SpargeAttn's rule and ours on SmolLM2 and DINOv2, and write accuracy_*.csv.

No text or picture below was used to choose a default.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from _models import Attention, Layer, Row, dense, dino_features, smollm_losses, write
from tqdm import tqdm

import sparge_rocm
from sparge_rocm import BlockPattern, SpargeConfig
from sparge_rocm._api.attn import used_pattern
from sparge_rocm._core.util import relative_l1, row_errors
from sparge_rocm._validate import parse
from sparge_rocm.backends.torch.predict import block_stats

TOPKS = (0.1, 0.2, 0.3, 0.5, 0.7)
FAR_OFF = 0.5  # worst_head_share counts the rows with a higher error
DEFAULT = SpargeConfig(predictor="probe", fill=True, min_tokens=0)


class Model(NamedTuple):
    name: str
    inputs: tuple[str, ...]
    curve_layers: tuple[int, ...]
    run: Callable[[str, Attention], torch.Tensor]
    compare: Callable[[torch.Tensor, torch.Tensor], Iterator[Row]]


def perplexity(exact: torch.Tensor, sparse: torch.Tensor) -> Iterator[Row]:
    yield {
        "measure": "perplexity",
        "dense": math.exp(exact.mean()),
        "default": math.exp(sparse.mean()),
    }


def similarity(exact: torch.Tensor, sparse: torch.Tensor) -> Iterator[Row]:
    cosines = torch.cosine_similarity(exact.double(), sparse.double(), dim=-1)
    tokens = {
        "class token": cosines[0],
        "mean patch": cosines[1:].mean(),
        "worst patch": cosines[1:].min(),
    }
    for name, cosine in tokens.items():
        yield {"measure": f"cosine, {name}", "dense": 1.0, "default": float(cosine)}


MODELS = (
    Model("SmolLM2", ("difflib",), (7, 17, 27), smollm_losses, perplexity),
    Model("DINOv2", ("rocket", "coffee", "chelsea"), (3, 7, 11), dino_features, similarity),
)


def attend(layer: Layer, config: SpargeConfig = DEFAULT) -> torch.Tensor:
    return sparge_rocm.attn(layer.q, layer.k, layer.v, is_causal=layer.causal, config=config)


def predict(layer: Layer, config: SpargeConfig = DEFAULT) -> BlockPattern:
    return used_pattern(layer.q, layer.k, layer.v, is_causal=layer.causal, config=config)


def spargeattn_ranks(layer: Layer) -> torch.Tensor:
    """Each block's place in its row under SpargeAttn's rule: the sink, then by pooled score."""
    config = SpargeConfig(predictor="mean", min_tokens=0)
    scores = block_stats(parse(layer.q, layer.k, None, config=config).problem).scores
    visible = predict(layer, dataclasses.replace(config, topk=1.0)).to_mask()
    scores[..., 0] = math.inf
    return (
        scores.where(visible, -math.inf).argsort(dim=-1, descending=True, stable=True).argsort(-1)
    )


def curve(layer: Layer, exact: torch.Tensor) -> Iterator[Row]:
    """In every row, SpargeAttn's rule gets as many blocks as ours keeps, forced ones included."""
    ranks = spargeattn_ranks(layer)
    for topk in TOPKS:
        config = dataclasses.replace(DEFAULT, topk=topk, regroup=False)
        ours = predict(layer, config)
        theirs = BlockPattern.from_mask(ranks < ours.to_mask().sum(-1, keepdim=True))
        row: Row = {"topk": topk, "density": ours.density}
        for name, pattern in (("spargeattn", theirs), ("probe", ours)):
            out = sparge_rocm.attn(
                layer.q, layer.k, layer.v, is_causal=layer.causal, pattern=pattern
            )
            row[name] = relative_l1(out, exact)
        yield row | {"probe_fill": relative_l1(attend(layer, config), exact)}


def errors(out: torch.Tensor, exact: torch.Tensor) -> Row:
    """That of the whole layer, then those of its rows, one for each query of each head."""
    rows = row_errors(out, exact)
    return {
        "l1": relative_l1(out, exact),
        "row_median": float(rows.median()),
        "row_p99": float(rows.quantile(0.99)),
        "row_worst": float(rows.max()),
        "worst_head_share": float((rows > FAR_OFF).float().mean(-1).max()),
    }


def measure(model: Model, sample: str, tables: dict[str, list[Row]]) -> None:
    """One dense pass gives every layer's own error; a sparse pass gives the model's."""
    source: Row = {"model": model.name, "input": sample}

    def observed(layer: Layer) -> torch.Tensor:
        exact, where = dense(layer), source | {"layer": layer.depth}
        density: Row = {"density": predict(layer).density}
        tables["layers"].append(where | density | errors(attend(layer), exact))
        if layer.depth in model.curve_layers:
            tables["curves"] += [where | row for row in curve(layer, exact)]
        return exact

    outputs = model.run(sample, observed), model.run(sample, attend)
    tables["models"] += [source | row for row in model.compare(*outputs)]


def main() -> None:
    tables: dict[str, list[Row]] = {"curves": [], "layers": [], "models": []}
    runs = [(model, sample) for model in MODELS for sample in model.inputs]
    for model, sample in tqdm(runs):
        measure(model, sample, tables)
        for name, rows in tables.items():
            write(f"accuracy_{name}", rows)


if __name__ == "__main__":
    main()
