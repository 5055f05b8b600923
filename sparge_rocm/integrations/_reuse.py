"""Attend with the pattern, or the token orders, that a layer found at an earlier step."""

from typing import Any, NamedTuple

import torch

from sparge_rocm._api.attn import attn, pattern_of, prepare
from sparge_rocm._core.util import warn_once
from sparge_rocm._patterns.block_pattern import BlockPattern
from sparge_rocm._validate import Request
from sparge_rocm.integrations._schedule import Schedule


class Reuse(NamedTuple):
    """Its methods take `attn`'s arguments, with a `config`."""

    schedule: Schedule
    layer: str
    item: int = 0  # where the layer attends over each batch item in turn

    @torch.compiler.disable(  # type: ignore[untyped-decorator]
        reason="reuse_patterns and reuse_orders keep tensors between steps, outside the graph. "
        "Leave them out, or compile without fullgraph=True."
    )
    def attn(self, *operands: torch.Tensor, **options: Any) -> Any:
        request = prepare(*operands, **options)
        settings = request.problem.options
        if request.by_sdpa or settings.keeps_all:
            return attn(*operands, **options)
        if self.schedule.reuse_orders and not settings.regroup:
            warn_once("reuse_orders has no effect on calls that do not regroup; see regroup=")
            if not self.schedule.reuse_patterns:
                return attn(*operands, **options)
        pattern = self._pattern(request)
        return attn(*operands, pattern=pattern, fill=settings.fill, **options)

    def pattern(self, *operands: torch.Tensor, **options: Any) -> BlockPattern:
        """The one that `attn` uses."""
        return self._pattern(prepare(*operands, **options))

    def _pattern(self, request: Request) -> BlockPattern:
        problem = request.problem
        q, k = problem.q.detach(), problem.k.detach()
        call = self[1:], q.shape, k.shape, q.device, problem.options, problem.key_mask is None
        old = self.schedule.recall(call)
        if old is not None and old.pattern is not None:
            return old.pattern
        orders = None if old is None else old.orders
        pattern = pattern_of(problem._replace(q=q, k=k, v=None, orders=orders))
        self.schedule.keep(call, pattern, old)
        return pattern
