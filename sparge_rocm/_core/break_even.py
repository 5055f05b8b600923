"""The size from which a call skips blocks. A smaller one is exact."""

from typing import NamedTuple

import torch

from sparge_rocm._core import tuning
from sparge_rocm._core.options import Options
from sparge_rocm._core.util import cdiv

# The side of the smallest square call that gains, as measured in docs/results/benchmarks.md.
_SIDE_CPU = 4096
_SIDE_GPU = 8192

# Pooling and probing read every key, however few the queries are.
_SIDE_OVER_LEAST_QUERIES = 8


class BreakEven(NamedTuple):
    """A long call has at least so many of each."""

    queries: int
    keys: int
    work: int  # queries times keys

    @classmethod
    def of_device(cls, q: torch.Tensor, options: Options) -> "BreakEven":
        """As timed for this kind of call on q's device, if it has been."""
        side = _SIDE_CPU if q.is_cpu else _SIDE_GPU
        for kind, timed in tuning.break_evens(q.device):
            if kind == tuning.kind_of(q.dtype, int(q.shape[-1]), options):
                side = timed or side
        return cls(side // _SIDE_OVER_LEAST_QUERIES, side, side * side)

    @classmethod
    def of_min_tokens(cls, min_tokens: int) -> "BreakEven":
        return cls(min_tokens, min_tokens, 0)

    def is_reached(self, seq_q: int, seq_k: int) -> bool:
        """With `&`, it is one guard of a compiled graph, and not three."""
        return (seq_q >= self.queries) & (seq_k >= self.keys) & (seq_q * seq_k >= self.work)

    def least_queries(self, seq_k: int) -> int | None:
        """In a long call with at most so many keys, if there is one."""
        return max(self.queries, cdiv(self.work, seq_k), 1) if seq_k >= self.keys else None
