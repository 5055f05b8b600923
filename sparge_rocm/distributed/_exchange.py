"""All-to-all between "my tokens of every head" and "every token of my heads"."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist


class Exchange(NamedTuple):
    """Tensors are [B, H, S, D] views. Each direction is the other's backward pass.

    Tokens are outermost on the wire, so what a rank receives is its whole sequence, in place.
    """

    group: dist.ProcessGroup | None
    rank: int
    tokens: list[int]  # how many each rank holds
    heads: list[list[int]]  # which each rank computes; several may need the same one
    bshd: bool  # the layout in memory on the side of the tokens

    def to_heads(self, x: torch.Tensor) -> torch.Tensor:
        batch, _, _, dim = x.shape
        send = x.new_empty(sum(self._by_tokens(batch, dim)))
        for heads, part in self._parts(send, batch, dim):
            part.copy_(x[:, heads])
        received = x.new_empty(sum(self.tokens), batch, len(self.heads[self.rank]), dim)
        sizes = self._by_heads(batch, dim), self._by_tokens(batch, dim)
        dist.all_to_all_single(received.view(-1), send, *sizes, self.group)
        return received.permute(1, 2, 0, 3)

    def differentiably_to_heads(self, x: torch.Tensor) -> torch.Tensor:
        return _ToHeads.apply(self, x)  # type: ignore[no-untyped-call]

    def to_tokens(self, x: torch.Tensor) -> torch.Tensor:
        """Sums a head that several ranks hold."""
        batch, _, _, dim = x.shape
        sizes = self._by_tokens(batch, dim), self._by_heads(batch, dim)
        received = x.new_empty(sum(sizes[0]))
        send = x.permute(2, 0, 1, 3).contiguous().view(-1)
        dist.all_to_all_single(received, send, *sizes, self.group)
        listed = [head for heads in self.heads for head in heads]
        count, tokens = len(set(listed)), self.tokens[self.rank]
        out = x.new_empty((batch, tokens, count, dim) if self.bshd else (batch, count, tokens, dim))
        out = out.transpose(1, 2) if self.bshd else out
        if count == len(listed):
            for heads, part in self._parts(received, batch, dim):
                out[:, heads] = part
            return out
        total = torch.zeros_like(out, dtype=torch.promote_types(x.dtype, torch.float32))
        for heads, part in self._parts(received, batch, dim):
            total[:, heads] += part
        return out.copy_(total)

    def _by_tokens(self, batch: int, dim: int) -> list[int]:
        """Elements for each rank, of my tokens."""
        return [self.tokens[self.rank] * batch * len(heads) * dim for heads in self.heads]

    def _by_heads(self, batch: int, dim: int) -> list[int]:
        """Elements for each rank, of my heads."""
        return [tokens * batch * len(self.heads[self.rank]) * dim for tokens in self.tokens]

    def _parts(
        self, wire: torch.Tensor, batch: int, dim: int
    ) -> Iterator[tuple[slice, torch.Tensor]]:
        """Each run of consecutive heads of my tokens, and its place on the wire."""
        start = 0
        for heads in self.heads:
            shape = (self.tokens[self.rank], batch, len(heads), dim)
            block = wire[start : start + math.prod(shape)].view(shape).permute(1, 2, 0, 3)
            start += math.prod(shape)
            for place, run in runs(heads):
                yield run, block[:, place]


def runs(heads: list[int]) -> Iterator[tuple[slice, slice]]:
    """For each run of consecutive numbers: its place in the list, and the numbers."""
    start = 0
    for stop in range(1, len(heads) + 1):
        if stop == len(heads) or heads[stop] != heads[stop - 1] + 1:
            yield slice(start, stop), slice(heads[start], heads[stop - 1] + 1)
            start = stop


class _ToHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: Exchange, x: torch.Tensor) -> torch.Tensor:
        ctx.exchange = exchange
        return exchange.to_heads(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, ctx.exchange.to_tokens(gradient)
