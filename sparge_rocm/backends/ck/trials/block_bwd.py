"""The trial of the backward pass over blocks, against the gradients of dense attention."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sparge_rocm._core.block_lut import BlockLut, lut_from_table, pack_bits
from sparge_rocm._core.options import EXACT
from sparge_rocm._core.problem import BlockProblem, Grads
from sparge_rocm._core.util import cdiv
from sparge_rocm.backends.ck.backward_launch import BackwardLaunches, specs_for
from sparge_rocm.backends.ck.limits import DTYPES
from sparge_rocm.backends.ck.trials import Outcome, Size, judge, poisoned_workspace
from sparge_rocm.codegen._backward import FUSED_TILE, BackwardSpec, instances
from sparge_rocm.codegen._spec import KernelSpec

_GROUP = 2
_SOFTCAP = 6.0  # some waves' scores are all below half of it, and so take the short way
_PADDED_KEYS = slice(-70, -60)
_FAR = 2**29


@dataclass(frozen=True)
class BackwardTrial:
    """GQA under a causal mask, with key padding and a ragged last block on both sides."""

    dtype: torch.dtype
    head_dim: int
    block: tuple[int, int] = (128, 128)
    may_fuse: bool = True
    softcap: bool = False
    element_masks: str = "none"  # or "boxes" or "bitmasks"
    size: Size = "small"

    @classmethod
    def like(cls, problem: BlockProblem, may_fuse: bool) -> "BackwardTrial":
        options, lut = problem.options, problem.kv_to_q
        assert lut is not None
        kinds = (kind for kind in ("boxes", "bitmasks") if getattr(lut, kind) is not None)
        return cls(
            dtype=problem.q.dtype,
            head_dim=problem.head_dim,
            block=(options.block_m, options.block_n),
            may_fuse=may_fuse,
            softcap=options.softcap > 0,
            element_masks=next(kinds, "none"),
        )

    def specs(self) -> list[KernelSpec]:
        return specs_for(self.dtype, self.head_dim, self.block, self.may_fuse, self.softcap)

    def run(self, device: torch.device) -> Outcome:
        with torch.device("cpu"):
            problem, exact, limits = self._example(device)
        measures = []
        choices = (0, FUSED_TILE + 1) if self.may_fuse else (None,)  # always fused, and never
        for splits, least_keys in itertools.product((1, _GROUP), choices):
            launches = BackwardLaunches(problem, splits, least_keys)
            results = [problem.q.new_full(x.shape, math.nan) for x in exact]
            launches.run(problem, results, poisoned_workspace(launches.workspace_bytes, device))
            measures += [
                (f"the error of d{name}", float((result.cpu() - expected).abs().max()), limit)
                for name, result, expected, limit in zip("qkv", results, exact, limits, strict=True)
            ]
        return judge(*measures)

    def _example(
        self, device: torch.device
    ) -> tuple[BlockProblem, Sequence[torch.Tensor], list[float]]:
        """The problem, its gradients, and the error that each may have."""
        generator = torch.Generator().manual_seed(0)
        (block_m, block_n), copies = self.block, 3 if self.size == "large" else 1
        seq_q = copies * block_m + 40
        seq_k = seq_q + 138
        q, k, v, d_out = (
            torch.randn(
                copies, heads * copies, n, self.head_dim, generator=generator, dtype=torch.float32
            ).to(self.dtype)
            for heads, n in ((_GROUP, seq_q), (1, seq_k), (1, seq_k), (_GROUP, seq_q))
        )
        d_lse = torch.randn(q.shape[:3], generator=generator, dtype=torch.float32)
        real = torch.ones(copies, seq_k, dtype=torch.bool)
        real[:, _PADDED_KEYS] = False
        allowed = torch.ones(seq_q, seq_k, dtype=torch.bool).tril(seq_k - seq_q) & real[0]
        seen, luts = self._pattern(allowed, q.shape[1], generator)

        out, lse, *exact = self._dense(q, k, v, d_out, d_lse, seen, torch.float64)
        plain = self._dense(q, k, v, d_out, d_lse, seen, self.dtype)[2:]
        limits = [
            float(2 * (rough - x).abs().max() + torch.finfo(self.dtype).eps * x.abs().max())
            for rough, x in zip(plain, exact, strict=True)
        ]
        k[:, :, _PADDED_KEYS] = v[:, :, _PADDED_KEYS] = math.nan
        options = EXACT._replace(
            scale=self._scale,
            right=0,
            bottom_right=True,
            block_m=block_m,
            block_n=block_n,
            softcap=_SOFTCAP * self.softcap,
        )
        q, k, v, real, *grads = (
            x.to(device) for x in (q, k, v, real, out.to(self.dtype), lse.float(), d_out, d_lse)
        )
        q_to_kv, kv_to_q = (_moved(lut, device) for lut in luts)
        problem = BlockProblem(q, k, v, real, None, options, False, q_to_kv, kv_to_q, Grads(*grads))
        return problem, exact, limits

    def _pattern(
        self, allowed: torch.Tensor, heads: int, generator: torch.Generator
    ) -> tuple[torch.Tensor, tuple[BlockLut, BlockLut]]:
        """The cells that each head sees, and both LUTs. Every query sees the first key."""
        (seq_q, seq_k), (block_m, block_n) = allowed.shape, self.block
        rows, columns = cdiv(seq_q, block_m), cdiv(seq_k, block_n)
        queries, keys = torch.arange(rows * block_m)[:, None], torch.arange(columns * block_n)
        listed = torch.rand(1, heads, rows, 1, columns, generator=generator, dtype=torch.float32)
        listed = (listed < 0.8) | (torch.arange(columns) == 0)
        seen = torch.nn.functional.pad(allowed, (0, len(keys) - seq_k, 0, len(queries) - seq_q))

        # Element mask 0 keeps everything, and the first column of tiles has it.
        ids = None if self.element_masks == "none" else torch.arange(columns).clamp(max=1).int()
        by_query, by_key = {}, {}
        if self.element_masks == "boxes":
            cut = (queries >= 7) & (keys < seq_k - 5) & (keys - queries >= 21)
            whole = [0, _FAR, 0, _FAR, -_FAR, _FAR]
            by_query["boxes"] = torch.tensor([whole, [7, _FAR, 0, seq_k - 5, 21, _FAR]]).int()
            by_key["boxes"] = torch.tensor([whole, [0, seq_k - 5, 7, _FAR, -_FAR, -21]]).int()
            seen &= cut | (keys < block_n)
        elif self.element_masks == "bitmasks":
            tiles = torch.randint(2, (2, *self.block), generator=generator).bool()
            tiles[0] = True
            by_query["bitmasks"], by_key["bitmasks"] = pack_bits(tiles), pack_bits(tiles.mT)
            seen &= tiles[1].repeat(rows, columns) | (keys < block_n)

        seen = seen.view(rows, block_m, columns, block_n) & listed[..., None]
        full = seen.all(-1).all(3, keepdim=True)
        tables = [x.expand(listed.shape) for x in (listed, full, ids) if x is not None]
        q_to_kv = lut_from_table(*tables)._replace(**by_query)
        kv_to_q = lut_from_table(*(x.transpose(2, 4) for x in tables))._replace(**by_key)
        return seen.flatten(4).flatten(2, 3)[..., :seq_q, :seq_k], (q_to_kv, kv_to_q)

    def _dense(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        d_out: torch.Tensor,
        d_lse: torch.Tensor,
        seen: torch.Tensor,
        dtype: torch.dtype,
    ) -> list[torch.Tensor]:
        """out, lse, dq, dk and dv, with all that a product takes or gives rounded to `dtype`.

        Autograd is of no use: this may run inside a backward pass, under that pass's hooks.
        """

        def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
            return (a.to(dtype).double() @ b.to(dtype).double()).to(dtype).double()

        k, v = (x.repeat_interleave(_GROUP, 1) for x in (k, v))
        scores, slope = product(q, k.mT) * self._scale, d_lse.new_tensor(self._scale)
        if self.softcap:
            tanh = (scores / _SOFTCAP).tanh()
            scores, slope = _SOFTCAP * tanh, slope * (1 - tanh**2)
        scores = scores.masked_fill(~seen, -math.inf)
        weights, d_weights = scores.softmax(-1), product(d_out, v.mT)
        delta = (weights * d_weights).sum(-1) - d_lse
        d_scores = weights * (d_weights - delta[..., None]) * slope
        dk, dv = (
            product(a.mT, b).unflatten(1, (-1, _GROUP)).sum(2)
            for a, b in ((d_scores, q), (weights, d_out))
        )
        return [product(weights, v), scores.logsumexp(-1), product(d_scores, k), dk, dv]

    @property
    def _scale(self) -> float:
        return 1 / math.sqrt(self.head_dim)


def _moved(lut: BlockLut, device: torch.device) -> BlockLut:
    tables: list[Any] = [None if table is None else table.to(device) for table in lut]
    return BlockLut(*tables)


def trials_for(specs: Sequence[KernelSpec]) -> list[BackwardTrial]:
    """Between them, the instances of one dtype and head size meet every kind of element mask."""
    left, trials = set(specs).intersection(instances()), []
    for spec in instances():
        if isinstance(spec, BackwardSpec) and spec.gradients == "keys":
            masks = "boxes" if spec.softcap else "bitmasks" if spec.tile == 64 else "none"
            dtype, block = DTYPES[spec.dtype], (spec.tile, spec.tile)
            trials.append(BackwardTrial(dtype, spec.head_dim, block, True, spec.softcap, masks))
    chosen = []
    while left:
        chosen.append(max(trials, key=lambda trial: len(left.intersection(trial.specs()))))
        left.difference_update(chosen[-1].specs())
    return chosen
