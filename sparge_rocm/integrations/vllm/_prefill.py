"""The sparse prefill of one layer: when it pays, getting it ready, and what it has done."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from sparge_rocm._core.break_even import BreakEven
from sparge_rocm._core.config import SpargeConfig
from sparge_rocm._core.util import cdiv
from sparge_rocm._core.varlen import PAGE_MULTIPLE
from sparge_rocm._validate.varlen import varlen_settings
from sparge_rocm.integrations.vllm._batch import Requests
from sparge_rocm.integrations.vllm._paged import PagedLayer


class Limits(NamedTuple):
    """The most that the engine schedules."""

    tokens: int  # in a batch
    requests: int
    keys: int  # in a request
    page: int

    @classmethod
    def of(cls, config: Any) -> "Limits":
        scheduler, page = config.scheduler_config, config.cache_config.block_size or 0
        return cls(
            scheduler.max_num_batched_tokens,
            scheduler.max_num_seqs,
            config.model_config.max_model_len,
            page if page and page % PAGE_MULTIPLE == 0 else PAGE_MULTIPLE,
        )


def break_even_of(paged: PagedLayer, config: SpargeConfig) -> BreakEven:
    """A server sees every length, so here a rule does not lift the device's break-even."""
    without_rule = replace(config, topk=None, cdf=None)
    return varlen_settings(paged.no_queries(), True, paged.window, config=without_rule)[2]


def too_short(break_even: BreakEven, limits: Limits, window: int | None) -> str | None:
    """Why no request of this layer could gain."""
    if window is not None and window < max(break_even.keys, break_even.queries):
        return f"a sliding window of {window} tokens"
    least = break_even.least_queries(limits.keys)
    if least is None or least > limits.keys:
        return f"max_model_len={limits.keys}, which is below the break-even"
    if least > limits.tokens:
        return f"max_num_batched_tokens={limits.tokens}, where the break-even needs {least}"
    return None


class SparsePrefill:
    def __init__(
        self,
        paged: PagedLayer,
        config: SpargeConfig,
        break_even: BreakEven,
        limits: Limits,
        *,
        backend: str,
        report: bool,
    ) -> None:
        self.paged = paged
        self.break_even = break_even
        self.tokens = 0  # that have run sparse
        self._config = replace(config, min_tokens=0)  # it is only given long requests
        self._limits = limits
        self._least = break_even.least_queries(limits.keys) or 1
        self._backend = backend
        self._kept = 0.0 if report else None  # the densities, summed over those tokens
        self._rehearsed: set[tuple[int, int]] = set()

    @property
    def density(self) -> float | None:
        return None if self._kept is None or not self.tokens else self._kept / self.tokens

    def attend(self, q: torch.Tensor, cache: torch.Tensor, batch: Any, out: torch.Tensor) -> None:
        config, backend = self._config, self._backend
        self.paged.attend(q, cache, Requests.of(batch), out, config=config, backend=backend)
        self.tokens += len(q)
        if self._kept is not None:
            found = self.paged.densities(q, cache, batch, config, backend)
            self._kept += sum(tokens * density for tokens, density in found)

    def rehearse(self, q: torch.Tensor, cache: torch.Tensor, out: torch.Tensor | None) -> None:
        """Once for each cache, make the largest call that there can be, on empty requests.

        That compiles and checks the kernels. Before there is a cache, vLLM is measuring how much
        memory a full batch takes, and so counts the workspace; `out` is then of no use to it.
        """
        pages = len(cache)
        if (kind := (pages, 0 if pages else len(q))) in self._rehearsed or is_capturing(q):
            return
        limits = self._limits
        if not pages:
            cache = self.paged.new_cache(limits.page, q.device)
            self.paged.check_layout(cache)
        if pages or len(q) < self._least:
            q, out = q.new_zeros(self._least, *q.shape[1:]), None
        count = min(limits.requests, len(q) // self._least)
        shapes = (count + 1,), (count,), (count, cdiv(limits.keys, cache.shape[2]))
        starts, lengths, table = (q.new_zeros(shape, dtype=torch.int32) for shape in shapes)
        requests = Requests(starts, lengths, table, min(len(q), limits.keys), limits.keys)
        self.paged.attend(q, cache, requests, out, config=self._config, backend=self._backend)
        self._rehearsed.add(kind)

    def rehearse_unless_done(self) -> None:
        if not self._rehearsed:
            self.rehearse(self.paged.no_queries(), torch.empty(0), None)


def is_capturing(x: torch.Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()
