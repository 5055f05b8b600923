"""A validated call, in the one form that every back end receives."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from sparge_rocm._tiles import Lists

UNBOUNDED = -1
"""A side of the window that has no limit."""

PV_SKIP_OFF = 1e29
"""A head whose PV threshold is at least this never skips."""

PROBE_ROWS = 4
"""Queries of each block whose true softmax scores the key blocks."""

MASS_FLOOR = 2.0**-64
"""Blocks with less probe mass than this tie, whatever a back end's exp does near underflow."""

FILL_GROUP = 32
"""Keys that one pooled key stands in for."""

TILT_ROWS = 32
"""Queries of each head whose mean weights the keys within a pooled group."""


class Options(NamedTuple):
    """Everything about a call that is not a tensor.

    The fields are also the trailing arguments of the `torch.library` ops, so they hold only types
    that an op schema can express. A threshold has one value, or one per query head.
    """

    backend: str
    scale: float  # always positive
    left: int  # window; a causal mask is right == 0
    right: int
    bottom_right: bool
    # A part of a larger call, whose band must meet it. Its backward pass gets that call's out and
    # lse, and its diagonal lies `shift` keys further right.
    is_part: bool
    shift: int
    predictor: str
    fill: bool  # applies to `Call.keep` too, but the API turns it off for a user's pattern
    round_up: bool  # a row that would keep nearly everything keeps everything
    by_mass: bool  # `amount` is a cdf rather than a top-k fraction
    amount: list[float]
    sim_threshold: list[float]  # negative turns the test off
    smooth_k: bool
    attention_sink: bool
    keep_diagonal: bool
    dense_tokens: list[int]  # start, stop, start, stop, ...; a negative bound counts from the end
    block_m: int
    block_n: int
    pipeline: str
    pv_skip: str
    pv_threshold: list[float]
    quant: str
    softcap: float  # 0 is off; only with `Call.rows`
    deterministic: bool  # of the backward pass

    @property
    def has_band(self) -> bool:
        return self.left != UNBOUNDED or self.right != UNBOUNDED

    @property
    def skips(self) -> bool:
        return self.pv_skip != "none" and min(self.pv_threshold) < PV_SKIP_OFF

    @property
    def keeps_all(self) -> bool:
        return min(self.amount) >= 1

    @property
    def approximations(self) -> dict[str, str]:
        """The settings that leave a call without a backward pass, each with its exact value."""
        causes = {
            "fill=True": "fill=False" if self.fill and not self.keeps_all else None,
            f"pv_skip={self.pv_skip!r}": "pv_skip='none'" if self.skips else None,
            f"quant={self.quant!r}": "quant='none'" if self.quant != "none" else None,
        }
        return {cause: remedy for cause, remedy in causes.items() if remedy}


EXACT = Options(
    backend="auto",
    scale=1.0,
    left=UNBOUNDED,
    right=UNBOUNDED,
    bottom_right=False,
    is_part=False,
    shift=0,
    predictor="mean",
    fill=False,
    round_up=False,
    by_mass=False,
    amount=[1.0],
    sim_threshold=[-1.0],
    smooth_k=False,
    attention_sink=False,
    keep_diagonal=False,
    dense_tokens=[],
    block_m=128,
    block_n=128,
    pipeline="vsa",
    pv_skip="none",
    pv_threshold=[PV_SKIP_OFF],
    quant="none",
    softcap=0.0,
    deterministic=False,
)
"""Nothing is dropped, masked or approximated."""


class Band(NamedTuple):
    """Query r sees key c when `low <= c - r <= high`. Its diagonal key is `r + diagonal`."""

    low: int
    high: int
    diagonal: int

    @classmethod
    def of(
        cls, seq_q: int, seq_k: int, left: int, right: int, bottom_right: bool, shift: int = 0
    ) -> "Band":
        """Both limits are clamped to [-seq_q, seq_k], and low <= high."""
        diagonal = shift + (seq_k - seq_q if bottom_right else 0)
        low = -seq_q if left == UNBOUNDED else max(diagonal - left, -seq_q)
        high = seq_k if right == UNBOUNDED else min(diagonal + right, seq_k)
        return cls(low, high, diagonal)


def count_blocks(tokens: int, block: int) -> int:
    return -(-tokens // block)


def evenly_spaced(count: int, tokens: int) -> list[int]:
    """The middles of `count` equal parts of range(tokens)."""
    return [(2 * i + 1) * tokens // (2 * count) for i in range(count)]


def rounds_up(kept: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
    """Whether a row with these numbers of blocks keeps them all, under `Options.round_up`.

    Even flat attention gives little mass to a sliver of a block at each end of the row.
    """
    return visible - kept <= 2 + visible // 8


@dataclass(frozen=True)
class Call:
    """A back end gets none that is empty, and every tensor's last dimension contiguous."""

    q: torch.Tensor  # [B, Hq, Sq, D], any strides
    k: torch.Tensor  # [B, Hk, Sk, D]
    v: torch.Tensor | None  # [B, Hk, Sk, Dv]; None when the call only predicts
    key_mask: torch.Tensor | None  # bool [B, Sk], True for real keys; the batch stride may be 0
    keep: torch.Tensor | None  # bool [B, Hq, Nq, Nk], strides may be 0; None means "predict it"
    options: Options
    bshd: bool = False  # the output's layout in memory
    rows: Lists | None = None  # in place of `keep`, and with the masks already taken into account

    @functools.cached_property
    def kind(self) -> Hashable:
        """Equal for calls that differ only in addresses of the same alignment."""
        tensors = [
            None if x is None else (x.shape, x.stride(), x.data_ptr() % 16)
            for x in (self.q, self.k, self.v, self.key_mask, self.keep, *(self.rows or ()))
        ]
        options = [tuple(x) if isinstance(x, list) else x for x in self.options]
        return self.q.device, self.q.dtype, self.bshd, *tensors, *options

    @property
    def is_empty(self) -> bool:
        return self.q.numel() == 0 or self.k.numel() == 0

    @property
    def batch(self) -> int:
        return self.q.shape[0]

    @property
    def heads_q(self) -> int:
        return self.q.shape[1]

    @property
    def heads_k(self) -> int:
        return self.k.shape[1]

    @property
    def seq_q(self) -> int:
        return self.q.shape[2]

    @property
    def seq_k(self) -> int:
        return self.k.shape[2]

    @property
    def head_dim(self) -> int:
        return self.q.shape[3]

    @property
    def blocks_q(self) -> int:
        return count_blocks(self.seq_q, self.options.block_m)

    @property
    def blocks_k(self) -> int:
        return count_blocks(self.seq_k, self.options.block_n)

    @property
    def map_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.heads_q, self.blocks_q, self.blocks_k

    @property
    def band(self) -> Band:
        options = self.options
        return Band.of(
            self.seq_q, self.seq_k, options.left, options.right, options.bottom_right, options.shift
        )

    @property
    def causal(self) -> bool:
        return self.options.right == 0

    @property
    def tilt_scale(self) -> float:
        """The scale of the mean query that weights fill's groups.

        That mean spans the whole sequence, so a causal call must not use it: it takes plain means.
        """
        return 0.0 if self.causal else self.options.scale

    @property
    def masked(self) -> bool:
        """Whether anything other than the end of the sequence can hide a key."""
        return self.options.has_band or self.key_mask is not None


class Backward(NamedTuple):
    """The backward pass of a call with `rows`. Every last dimension is contiguous."""

    call: Call
    columns: Lists
    out: torch.Tensor  # [B, Hq, Sq, Dv]
    lse: torch.Tensor  # contiguous fp32 [B, Hq, Sq]
    d_out: torch.Tensor  # like out, with any strides
    d_lse: torch.Tensor  # like lse
    dq: torch.Tensor  # these three are to be written, all of each
    dk: torch.Tensor
    dv: torch.Tensor

    @property
    def deterministic(self) -> bool:
        return self.call.options.deterministic or torch.are_deterministic_algorithms_enabled()
