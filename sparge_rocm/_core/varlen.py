"""A ragged batch of requests, whose lengths stay on the device."""

from collections.abc import Hashable
from typing import NamedTuple

import torch

from sparge_rocm._core.break_even import BreakEven
from sparge_rocm._core.options import Options
from sparge_rocm._core.problem import ON_NVIDIA, SMALL_STORAGE, layouts_of
from sparge_rocm._core.util import SymInt, cdiv

PAGE_MULTIPLE = 16
"""A page holds a multiple of this many tokens."""


class VarlenProblem(NamedTuple):
    """Each request is a `BlockProblem` of its own, aligned bottom-right, with predicted blocks.

    One that does not reach `break_even` keeps every block. Nothing is regrouped or quantised. The
    results are out [T, Hq, Dv] and lse [T, Hq]. Rows of no request are 0, with lse = -inf.

    Under `options.softcap`, the cap applies to each product that makes a score: the probe's, the
    block means' and the pooled keys', before their bias. Fill's weights are then uniform.

    fp8 keys and values convert exactly to q's dtype, and are pooled as such. `k_scale` then
    multiplies `options.scale`, and `v_scale` the output.

    A kernel cannot raise, so it writes NaN to out and lse, and reads nothing out of bounds:

    - in every row, if `cu_seqlens_q` falls or leaves [0, T], or a `k_scale` is not a positive
      finite number;
    - in a request's rows, if it is longer than `max_seq_q` or `max_seq_k`, if its keys leave K or
      their number is negative or above what `cu_seqlens_k` gives it, or if a key that one of its
      queries sees is on a page that the cache lacks. Other entries of the table may be anything.
    """

    q: torch.Tensor  # [T, Hq, D]
    k: torch.Tensor  # [Tk, Hk, D], or [pages, page, Hk, D] with a block table
    v: torch.Tensor  # likewise, with Dv channels and k's dtype
    # The tables are int32, and their last dimension is contiguous.
    cu_seqlens_q: torch.Tensor  # [B + 1]
    cu_seqlens_k: torch.Tensor | None  # [B + 1], unless K is paged
    seqused_k: torch.Tensor | None  # [B]; packed keys may do without
    block_table: torch.Tensor | None  # [B, n], with room for `max_seq_k` keys in a row
    k_scale: torch.Tensor | None  # fp32 [Hk], whose stride may be 0, if and only if K is fp8
    v_scale: torch.Tensor | None
    options: Options
    break_even: BreakEven
    max_seq_q: SymInt  # at least 1 and at most T
    max_seq_k: SymInt  # at least 1

    def plan_key(self) -> Hashable:
        """A plan serves every `max_seq_k` with as many blocks, and reads it in each run."""
        small = [
            (ON_NVIDIA and x.is_cuda) or x.untyped_storage().nbytes() < SMALL_STORAGE
            for x in self[:3]
        ]
        sizes = self.max_seq_q, self.blocks_k
        return self.options, self.break_even, sizes, layouts_of(*self[:9]), *small

    @property
    def batch(self) -> int:
        return self.cu_seqlens_q.shape[0] - 1

    @property
    def tokens(self) -> int:
        return self.q.shape[0]

    @property
    def heads_q(self) -> int:
        return self.q.shape[1]

    @property
    def heads_k(self) -> int:
        return self.k.shape[-2]

    @property
    def head_dim(self) -> int:
        return self.q.shape[2]

    @property
    def blocks_k(self) -> int:
        """The most in a request."""
        return cdiv(self.max_seq_k, self.options.block_n)

    @property
    def blocks_q(self) -> int:
        """The most in all requests together."""
        return self._blocks_in(self.batch)

    @property
    def long_requests(self) -> int:
        """The most that can reach the break-even. Only they need a block map and pooled keys."""
        least = self.break_even.least_queries(self.blocks_k * self.options.block_n)
        if self.options.keeps_all or least is None or least > self.max_seq_q:
            return 0
        return min(self.batch, self.tokens // least)

    @property
    def long_blocks_q(self) -> int:
        """The most in all long requests together."""
        return self._blocks_in(self.long_requests)

    def _blocks_in(self, requests: int) -> int:
        block = self.options.block_m
        ragged = (self.tokens + min(requests, self.tokens) * (block - 1)) // block
        return min(ragged, requests * cdiv(self.max_seq_q, block))
