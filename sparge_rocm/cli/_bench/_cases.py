"""What is measured: inputs, and the configs to time on them."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sparge_rocm import BlockPattern, SpargeConfig
from sparge_rocm._core.config import TALL_BLOCK
from sparge_rocm.cli import _qkv

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}

BARE = SpargeConfig(
    predictor="mean", fill=False, attention_sink=False, keep_diagonal=False, regroup=False
)
"""With no forced blocks and no fill, the density is what `topk` says and is all of the work."""

_BLOCK = 128


@dataclass(frozen=True)
class Case:
    suite: str
    source: tuple[int, ...] | Path  # (B, H, S, D) of Gaussian noise, or saved tensors
    configs: Sequence[SpargeConfig]
    dtype: str = "fp16"
    layout: str = "bhsd"
    causal: bool | None = None  # None: as the file says, or else not causal
    flex: bool = False
    repeat: int = 1  # copies of the batch
    # This share of the key blocks scores far below the rest. A predictor would drop exactly those,
    # leaving PV-skip nothing to do, so such a case attends over a random pattern instead.
    weak: float | None = None


class Inputs(NamedTuple):
    q: torch.Tensor  # [B, H, S, D] views, laid out in memory as the case says
    k: torch.Tensor
    v: torch.Tensor
    causal: bool
    scale: float | None
    name: str


def sweep(base: SpargeConfig = BARE, **settings: Sequence[Any]) -> list[SpargeConfig]:
    """`base` with every combination of the settings."""
    configs = []
    for values in itertools.product(*settings.values()):
        fields = dict(zip(settings, values, strict=True))
        if fields.get("block_m") == TALL_BLOCK[0]:
            fields["block_n"] = TALL_BLOCK[1]
        configs.append(dataclasses.replace(base, **fields))
    return configs


def make_inputs(case: Case, device: torch.device) -> Inputs:
    dtype = DTYPES[case.dtype]
    if isinstance(case.source, Path):
        saved = _qkv.load(case.source)
        q, k, v = (x.to(device, dtype) for x in (saved["q"], saved["k"], saved["v"]))
        causal, scale, name = saved["causal"], saved["scale"], case.source.stem
    else:
        generator = torch.Generator(device).manual_seed(0)
        q, k, v = (
            torch.randn(case.source, generator=generator, device=device, dtype=dtype) for _ in "qkv"
        )
        causal, scale, name = False, None, "noise"
    if case.repeat > 1:
        q, k, v = (x.repeat(case.repeat, 1, 1, 1) for x in (q, k, v))
    if case.weak is not None:
        weak = _weak_blocks(case.weak, k).repeat_interleave(_BLOCK)[: k.shape[2]]
        q[..., 0], k[..., 0] = 16, -24 * weak
    if case.layout == "bshd":
        q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))
    return Inputs(q, k, v, causal if case.causal is None else case.causal, scale, name)


def _weak_blocks(share: float, k: torch.Tensor) -> torch.Tensor:
    """Evenly spread, and never the first."""
    edges = (torch.arange(-(-k.shape[2] // _BLOCK) + 1, device=k.device) * share).floor()
    return edges.diff() > 0


def given_pattern(inputs: Inputs, share: float, config: SpargeConfig) -> tuple[BlockPattern, float]:
    """A random pattern for a case with weak blocks, and the share of its tiles that can skip."""
    q, weak = inputs.q, _weak_blocks(share, inputs.k)
    assert isinstance(config.topk, float)
    shape = (*q.shape[:2], -(-q.shape[2] // config.block_m), len(weak))
    draws = torch.rand(shape, generator=torch.Generator(q.device).manual_seed(0), device=q.device)
    keep = draws.argsort(-1) < int(config.topk * len(weak))
    after_a_strong_tile = (keep & ~weak).cumsum(-1) > 0
    skipped = (keep & weak & after_a_strong_tile).sum() / keep.sum()
    return BlockPattern.from_mask(keep, (config.block_m, _BLOCK)), float(skipped)


_MAIN = (2, 32, 16384, 128)
_KEPT = (0.1, 0.2, 0.3, 0.4, 0.6, 0.9)
_MODES = ("none", "warp", "block")

SUITES = {
    "sparsity": [
        Case("sparsity", _MAIN, sweep(quant=("none", "int8", "int8_fp8"), topk=_KEPT), flex=True)
    ],
    "shapes": [
        Case("shapes", _MAIN, sweep(topk=[0.4]), causal=True),
        Case("shapes", (1, 40, 75600, 128), sweep(topk=[0.3]), "bf16", "bshd"),  # Wan at 720p
        Case("shapes", (2, 30, 17776, 64), sweep(topk=[0.4])),  # CogVideoX
        Case("shapes", _MAIN, sweep(topk=[0.4], block_m=[64, 256])),
    ],
    "probe": [
        Case("probe", _MAIN, sweep(topk=[0.4], predictor=("mean", "probe"), fill=(False, True))),
    ],
    "regroup": [
        Case("regroup", shape, sweep(SpargeConfig(topk=0.3), regroup=(False, True)))
        for shape in (
            *((1, 16, tokens, 64) for tokens in (6144, 8192, 16384)),
            *((1, 40, tokens, 128) for tokens in (6144, 32760, 75600)),  # Wan at 480p and at 720p
        )
    ],
    "pv-skip": [
        Case("pv-skip", _MAIN, sweep(pv_skip=_MODES, topk=(0.1, 0.4, 0.9)), weak=0.35),
        *(
            Case("pv-skip", _MAIN, sweep(pv_skip=_MODES, topk=[0.4]), weak=weak)
            for weak in (0.0, 0.1, 0.2, 0.5, 0.7)
        ),
    ],
    "lengths": [
        *(
            Case("lengths", (1, 24, tokens, 128), [*sweep(topk=[0.4]), SpargeConfig()])
            for tokens in (1024, 2048, 4096, 8192)
        ),
        Case("lengths", (1, 8, 2**17, 128), sweep(topk=(0.1, 0.4))),
        Case("lengths", (1, 1, 2**20, 128), sweep(topk=(0.01, 0.1))),
    ],
}
