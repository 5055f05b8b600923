"""The trial of the forward pass over a given LUT with element masks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from sparge_rocm._core.block_lut import BlockLut, lut_from_pairs, lut_from_table, pack_bits
from sparge_rocm._core.options import EXACT
from sparge_rocm._core.problem import BlockProblem
from sparge_rocm.backends.ck.launch import Launches, lut_spec
from sparge_rocm.backends.ck.limits import DTYPES
from sparge_rocm.backends.ck.placement import orders_rows
from sparge_rocm.backends.ck.trials import Outcome, Size, judge, poisoned_workspace
from sparge_rocm.codegen._attention import LutSpec
from sparge_rocm.codegen._spec import KernelSpec
from sparge_rocm.reference._attend import attend

_MAX_LSE_ERROR = 1e-3
_SOFTCAP = 12.0  # only the scores of the loud keys come near it
_LOUD_KEYS = slice(130, 140)
_PADDED_KEYS = slice(290, 310)
_EMPTY_ROWS = 5  # the last ones


@dataclass(frozen=True)
class LutTrial:
    """Layers of cells overlap, and so list some tiles twice. They meet a window and key padding."""

    spec: LutSpec
    ordered: bool = False  # the rows are sorted by length, though they are too few to gain by it
    size: Size = "small"

    @classmethod
    def like(cls, problem: BlockProblem) -> "LutTrial":
        return cls(lut_spec(problem), orders_rows(problem))

    def specs(self) -> list[KernelSpec]:
        return Launches(self._problem()[0], self.ordered).specs

    def run(self, device: torch.device) -> Outcome:
        problem, counts = self._problem()
        q, k, v, key_mask = (x.to(device) for x in problem[:4] if x is not None)
        lut = BlockLut._make(x if x is None else x.to(device) for x in problem.q_to_kv or ())
        moved = problem._replace(q=q, k=k, v=v, key_mask=key_mask, q_to_kv=lut)
        launches = Launches(moved, self.ordered)
        out, lse = (
            q.new_full(q.shape, math.nan),
            q.new_full(q.shape[:3], math.nan, dtype=torch.float32),
        )
        launches.run(moved, (out, lse), poisoned_workspace(launches.workspace_bytes, device))

        expected, expected_lse = _attend(problem, counts, torch.float64)
        limit = 2 * (_attend(problem, counts, q.dtype)[0] - expected).abs().max()
        limit += torch.finfo(q.dtype).eps * expected.abs().max()
        lse_errors = (lse.cpu() - expected_lse).abs().where(lse.cpu() != expected_lse, 0)
        return judge(
            ("the output's error", float((out.cpu() - expected).abs().max()), float(limit)),
            ("the error of lse", float(lse_errors.max()), _MAX_LSE_ERROR),
        )

    def _problem(self) -> tuple[BlockProblem, torch.Tensor]:
        """On the CPU, with GQA and ragged last blocks; and how often each cell counts."""
        spec, generator = self.spec, torch.Generator().manual_seed(0)
        copies, seq_q, seq_k = (2, 600, 950) if self.size == "large" else (1, 170, 440)
        with torch.device("cpu"):
            q, k, v = (
                torch.randn(
                    (copies, copies * heads, tokens, spec.head_dim),
                    generator=generator,
                    dtype=torch.float32,
                ).to(DTYPES[spec.dtype])
                for heads, tokens in ((2, seq_q), (1, seq_k), (1, seq_k))
            )
            k[:, :, _LOUD_KEYS] *= 4
            real = torch.ones(seq_k, dtype=torch.bool)
            real[_PADDED_KEYS], k[:, :, _PADDED_KEYS], v[:, :, _PADDED_KEYS] = (
                False,
                math.nan,
                math.nan,
            )
            options = EXACT._replace(
                scale=spec.head_dim**-0.5,
                right=seq_k - 60,
                block_m=spec.block_m,
                block_n=spec.block_n,
                softcap=_SOFTCAP * spec.softcap,
            )
            allowed = real.expand(seq_q, -1).tril(options.right)
            if spec.element_masks == "boxes":
                lut, layers = self._boxes(allowed)
            else:
                lut, layers = self._bitmasks(allowed, q.shape[:2], generator)
        problem = BlockProblem(q, k, v, real.expand(copies, -1), None, options, q_to_kv=lut)
        return problem, layers.sum(-3) * allowed

    def _boxes(self, allowed: torch.Tensor) -> tuple[BlockLut, torch.Tensor]:
        """One of each mask type, in ragged lists that all heads share."""
        (seq_q, seq_k), far = allowed.shape, 2**30
        stop = seq_q - _EMPTY_ROWS
        boxes = [
            (0, stop, 0, 270, -far, far),
            (9, stop, 150, seq_k, -far, seq_k - stop),
            (40, 150, 100, seq_k - 7, 60, far),
            (70, stop, 33, seq_k, 101, 230),
        ]
        layers = torch.zeros(len(boxes), seq_q, seq_k, dtype=torch.bool)
        for layer, (top, bottom, left, right, least, most) in zip(layers, boxes, strict=True):
            layer[top:bottom, left:right] = True
            layer.triu_(max(least, -seq_q)).tril_(min(most, seq_k))
        tiles = self._tiles(layers & allowed).flatten(-2)
        owners, ids, others = where = tiles.any(-1).nonzero(as_tuple=True)
        ids = ids.masked_fill(tiles.all(-1)[where], -1)
        return lut_from_pairs(owners, others, ids, len(tiles), torch.tensor(boxes)), layers

    def _bitmasks(
        self, allowed: torch.Tensor, heads: Sequence[int], generator: torch.Generator
    ) -> tuple[BlockLut, torch.Tensor]:
        """Random ones, in padded lists of each head's own."""
        layers = torch.rand(*heads, 2, *allowed.shape, generator=generator) < 0.3
        layers[:, 0, 0, :, :256], layers[:, 1:, 0, :, :128] = True, False
        layers[..., -_EMPTY_ROWS:, :] = False
        tiles = self._tiles(layers & allowed).flatten(-2)
        listed = tiles.any(-1)
        ids = torch.arange(listed.numel(), dtype=torch.int32).view(listed.shape)
        bitmasks = pack_bits(self._tiles(layers)).flatten(0, -3).contiguous()
        return lut_from_table(listed, tiles.all(-1), ids)._replace(bitmasks=bitmasks), layers

    def _tiles(self, layers: torch.Tensor) -> torch.Tensor:
        """[..., layers, Sq, Sk] as [..., Nq, layers, Nk, block_m, block_n]."""
        (*_, seq_q, seq_k), rows, columns = layers.shape, self.spec.block_m, self.spec.block_n
        padded = torch.nn.functional.pad(layers, (0, -seq_k % columns, 0, -seq_q % rows))
        return padded.unfold(-2, rows, rows).unfold(-2, columns, columns).transpose(-5, -4)


def trials_for(specs: Sequence[KernelSpec]) -> list[LutTrial]:
    chosen = (spec for spec in specs if isinstance(spec, LutSpec))
    return [LutTrial(spec, ordered=spec.block_m == 128) for spec in chosen]


def _attend(
    problem: BlockProblem, counts: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """out and lse in float64, with the products and the output rounded to `dtype`."""
    q, k, v = (x.double().nan_to_num(0) for x in problem[:3] if x is not None)
    k, v = (x.repeat_interleave(problem.heads_q // problem.heads_k, 1) for x in (k, v))
    scores = (q @ k.mT).to(dtype).double() * problem.options.scale
    if softcap := problem.options.softcap:
        scores = softcap * (scores / softcap).tanh()
    out, lse = attend(scores, counts.double().log(), v)
    return out.to(dtype).double(), lse
