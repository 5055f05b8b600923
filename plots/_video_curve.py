"""The methods that the video chart compares, and their errors at equal density."""

import dataclasses

import torch
from _models import Layer, Row, dense
from accuracy_measure import attend, predict, spargeattn_ranks
from comfy_kitchen.backends.eager.sol_attn import sol_attn

import sparge_rocm
from sparge_rocm import BlockPattern, SpargeConfig
from sparge_rocm._core.util import relative_l1

_METHODS = {
    "spargeattn": SpargeConfig(predictor="mean", fill=False),
    "sol_attn": SpargeConfig(predictor="mean"),
    "in_order": SpargeConfig(regroup=False),
    "regrouped": SpargeConfig(regroup=True),
}


def configs(topk: float) -> dict[str, SpargeConfig]:
    """What is timed for each method. For Sol-Attn, that is our call which is most like it."""
    return {name: dataclasses.replace(config, topk=topk) for name, config in _METHODS.items()}


def errors_at(layer: Layer, topk: float) -> Row:
    """SpargeAttn's rule gets as many blocks as ours. Sol-Attn gets its diagonal band on top."""
    q, k, v = layer[1:4]
    ours = predict(layer, configs(topk)["regrouped"])
    theirs = BlockPattern.from_mask(spargeattn_ranks(layer) < ours.to_mask().sum(-1, keepdim=True))
    heads = zip(*(x.transpose(1, 2).split(1, 2) for x in (q, k, v)), strict=True)
    sol = torch.cat([sol_attn(*head, topk_ratio=ours.density) for head in heads], 2)
    outputs = {
        "spargeattn": sparge_rocm.attn(q, k, v, pattern=theirs),
        "sol_attn": sol.transpose(1, 2),
        "in_order": attend(layer, configs(topk)["in_order"]),
        "regrouped": sparge_rocm.attn(q, k, v, pattern=ours, fill=True),
    }
    exact = dense(layer)
    row: Row = {"topk": topk, "density": ours.density}
    return row | {name: relative_l1(out, exact) for name, out in outputs.items()}
