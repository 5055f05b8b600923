"""The hashable settings of a problem, and the constants of the algorithm."""

from typing import NamedTuple

import torch

UNBOUNDED = -1
"""A side of the window that has no limit."""

PV_SKIP_OFF = 1e29
"""A head whose PV threshold is at least this never skips."""

PROBE_ROWS = 4
"""Queries of each block whose true softmax scores the key blocks."""

SURVEY_ROWS, SURVEY_WEIGHT = 32, 2.5
"""Queries of each block. Their mass on a pooled key, times its spread and this weight, is need."""

MASS_FLOOR = 2.0**-64
"""Blocks with less probe mass than this tie, whatever a back end's exp does near underflow."""

EXACT_ROWS = 128
"""The last queries of a causal sequence decide what comes next, so the probe keeps them exact."""

FLAT = 0.9
"""Under `fidelity`, a row is dense if its mass is spread evenly over this share of its blocks.

Fill gets the mass of nearly equal scores right, yet loses all that tells their queries apart.
"""

FILL_GROUP = 32
"""Keys that one pooled key stands in for."""

MEAN_QUERY_ROWS = 32
"""Queries of each head whose mean weights the keys within a pooled group."""

SPREAD_SHARE, MOST_SPREAD = 0.25, 1.0
"""A group's *spread* is this share of its keys' variance in score, up to that limit.

A clustered group's score gains it. A half would restore its mass, but too much of that would then
go to the group's mean value.
"""


class Options(NamedTuple):
    """Everything about a `BlockProblem` that is not a tensor.

    The fields are also arguments of the `torch.library` ops, so they hold only types that an op
    schema can express. A threshold has one value, or one per query head.
    """

    backend: str
    scale: float  # always positive
    left: int  # window; a causal mask is right == 0
    right: int
    bottom_right: bool
    # A part of a larger call, whose window must meet it. Its backward pass gets that call's out and
    # lse, and its diagonal lies `shift` keys further right.
    is_part: bool
    shift: int
    predictor: str
    fill: bool  # applies to a given block mask too
    round_up: bool  # a row that would keep nearly everything keeps everything
    rule: str  # what `threshold` is: "topk", "cdf" or "fidelity"
    threshold: tuple[float, ...]
    sim_threshold: tuple[float, ...]  # -1 turns the test off
    smooth_k: bool
    attention_sink: bool
    keep_diagonal: bool
    dense_tokens: tuple[int, ...]  # start, stop, start, stop, ...; negative counts from the end
    block_m: int
    block_n: int
    pipeline: str
    pv_skip: str
    pv_threshold: tuple[float, ...]
    quant: str
    softcap: float  # 0 is off; only with a given LUT, or in a ragged batch
    deterministic: bool  # of the backward pass
    empty_rows: bool = False  # a LUT's element masks may leave a query without a key
    regroup: bool = False  # blocks are those of the problem's orders, or of ones to be found
    least_kept: int = 1  # blocks in a row, under "fidelity"
    clustered: bool = False  # the tokens are already in their regrouped order

    @property
    def has_window(self) -> bool:
        return self.left != UNBOUNDED or self.right != UNBOUNDED

    @property
    def skips(self) -> bool:
        return self.pv_skip != "none" and min(self.pv_threshold) < PV_SKIP_OFF

    @property
    def keeps_all(self) -> bool:
        return min(self.threshold) >= 1

    @property
    def ranks_by_need(self) -> bool:
        """Rather than by mass or mean score."""
        can = self.clustered and self.fill and self.predictor == "probe"
        return self.rule == "fidelity" or (self.rule == "topk" and can)

    @property
    def exact_rows(self) -> int:
        """How many last queries keep every block. A part's caller sees to those of the whole."""
        return (
            EXACT_ROWS if self.predictor == "probe" and self.right == 0 and not self.is_part else 0
        )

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
    rule="topk",
    threshold=(1.0,),
    sim_threshold=(-1.0,),
    smooth_k=False,
    attention_sink=False,
    keep_diagonal=False,
    dense_tokens=(),
    block_m=128,
    block_n=128,
    pipeline="vsa",
    pv_skip="none",
    pv_threshold=(PV_SKIP_OFF,),
    quant="none",
    softcap=0.0,
    deterministic=False,
)
"""Nothing is dropped, masked or approximated."""


class Window(NamedTuple):
    """Query r sees key c when `min_offset <= c - r <= max_offset`."""

    min_offset: int
    max_offset: int
    diagonal: int  # query r's diagonal key is r + diagonal

    @classmethod
    def of(
        cls, seq_q: int, seq_k: int, left: int, right: int, bottom_right: bool, shift: int = 0
    ) -> "Window":
        """Both offsets are clamped to [-seq_q, seq_k], and in order."""
        diagonal = shift + (seq_k - seq_q if bottom_right else 0)
        min_offset = -seq_q if left == UNBOUNDED else max(diagonal - left, -seq_q)
        max_offset = seq_k if right == UNBOUNDED else min(diagonal + right, seq_k)
        return cls(min_offset, max_offset, diagonal)

    def holds(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        return (keys >= queries + self.min_offset) & (keys <= queries + self.max_offset)


def evenly_spaced(count: int, tokens: int) -> list[int]:
    """The middles of `count` equal parts of range(tokens)."""
    return [(2 * i + 1) * tokens // (2 * count) for i in range(count)]


def rounds_up(kept: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
    """Whether a row with these numbers of blocks keeps them all, under `Options.round_up`.

    Even flat attention gives little mass to a sliver of a block at each end of the row.
    """
    return visible - kept <= 2 + visible // 8


class TileConfig(NamedTuple):
    """How a kernel divides its work. In `GatherOptions`, a 0 leaves the choice to the kernel.

    A gather kernel's rows are a group's (query, head) pairs for one KV head, query by query. They
    are padded to a power of two of at least 16.
    """

    tile_m: int = 0  # rows that a program holds
    tile_n: int = 0  # keys in a step
    num_splits: int = 0  # programs that share a list of keys (split-KV)
    num_warps: int = 0
    num_stages: int = 0


class GatherOptions(NamedTuple):
    backend: str
    scale: float  # always positive
    softcap: float = 0.0  # 0 is off
    deterministic: bool = False  # of the backward pass
    autotune: bool = False  # replace `tile` by the one that a trial finds fastest
    tile: TileConfig = TileConfig()
