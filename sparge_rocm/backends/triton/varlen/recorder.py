"""A ragged batch as the launches of block attention see it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl

from sparge_rocm._core.problem import BlockProblem
from sparge_rocm._core.varlen import VarlenProblem
from sparge_rocm.backends.triton import fp8
from sparge_rocm.backends.triton.block.plan import BlockRecorder
from sparge_rocm.backends.triton.common import Operand
from sparge_rocm.backends.triton.request import Ragged
from sparge_rocm.backends.triton.tiles import Cache


def heads_first(x: torch.Tensor) -> torch.Tensor:
    """Packed tokens as [1, H, T, D], and a paged cache as [pages, H, page, D]."""
    return (x if x.dim() == 4 else x[None]).transpose(1, 2)


def outline(problem: VarlenProblem) -> BlockProblem:
    """A problem that needs the buffers and the programs that the long requests can.

    Its tensors have only their shapes. Q is one batch item, and K and V have one for each request.
    """
    options = problem.options
    queries = 1, problem.heads_q, problem.long_blocks_q * options.block_m
    keys = problem.long_requests, problem.heads_k, problem.blocks_k * options.block_n
    q, k, v = (
        problem.q.as_strided((*tokens, x.shape[-1]), (0, 0, 0, 0))
        for tokens, x in zip((queries, keys, keys), problem[:3], strict=True)
    )
    return BlockProblem(q, k, v, None, None, options)


class VarlenRecorder(BlockRecorder):
    """Its `problem` is the `outline`. A plan's key holds every size and stride, so none is late."""

    given: VarlenProblem

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.problem = outline(self.given)
        if self.given.long_requests:
            self.ragged = self.requests("long")

    def requests(self, kind: str) -> Ragged:
        names = f"{kind}_requests", "k_head_scales", "v_head_scales"
        return Ragged(*map(self.buffers.__getitem__, names))

    @property
    def page(self) -> int:
        """Its tokens, or 0 if K and V are packed."""
        return 0 if self.given.block_table is None else self.given.k.shape[1]

    @functools.cached_property
    def inputs(self) -> Sequence[torch.Tensor]:
        def change(x: torch.Tensor) -> torch.Tensor:
            return heads_first(fp8.loadable(x, self.device))

        return [self.view(x, change) for x in self.given[:3]]

    @property
    def out(self) -> torch.Tensor:
        return heads_first(self.results[0])

    @property
    def window(self) -> tuple[int, ...]:
        return 0, 0, 0  # each request has its own

    def operand(self, x: torch.Tensor) -> Operand | Cache:
        q, k, v = self.inputs
        if x is self.problem.q:
            return Operand.of(q)
        if x is not self.problem.k and x is not self.problem.v:
            return super().operand(x)
        return Cache(*Operand.of(k if x is self.problem.k else v), tl.constexpr(self.page))

    def size(self, x: torch.Tensor, dim: int) -> int:
        return x.shape[dim]

    def stride(self, x: torch.Tensor | None, dim: int, unused: int = 0) -> int:
        return unused if x is None or x.shape[dim] == 1 else x.stride(dim)
