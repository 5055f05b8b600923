"""Streams of keys: the form in which short ranges and selected tokens reach the kernels."""

from typing import NamedTuple

import torch


class Streams(NamedTuple):
    """For each *group* of consecutive queries, the keys that are gathered for it.

    An entry of a stream is the first token of a run of `run` keys. A key that is listed twice
    counts twice. Keys that no stream lists are never read. All query heads of a KV head share its
    streams.

    Without `spans`, group g has the `queries` queries from `g * queries` on, and all of row g of
    `starts`. A negative entry is skipped, and so is any key past the end of k.

    With `spans`, keys are not checked and must exist, unless their entry has a record. Group g is
    described by the five numbers of `spans[g]`:

    - Its first query, and the one after its last. Groups hold at most `queries` queries, may be
      empty, and tile range(`covered`) in any order. Queries from `covered` on see nothing.
    - Where its entries begin in its row of `starts` (or in the only row), where the *full* ones
      end, and where all end. Every query of the group sees every key of a full entry.

    `cuts` says which queries see an entry that is not full. It is of one of two kinds:

    - Without `records`, bit i says that query i of the group sees the run. Then no entry is full,
      and `queries` is at most 32.
    - With `records`, it is a row of them: `query_start <= query < query_stop`,
      `key_start <= key < key_stop` and `low <= key - query <= high`, as in `_tiles.Lists`.
    """

    starts: torch.Tensor  # int32 or int64 [B|1, groups|1, Hkv|1, n]; leading 1s may be left out
    spans: torch.Tensor | None = None  # contiguous int32 [groups, 5]
    cuts: torch.Tensor | None = None  # int32, with the shape and strides of `starts`
    records: torch.Tensor | None = None  # contiguous int32 [M, 6]
    queries: int = 1
    run: int = 1
    covered: int | None = None  # None is every query
    diagonal: int | None = None  # skip keys past `query + diagonal`; only for queries == 1


class Tile(NamedTuple):
    """How a Triton kernel divides the forward pass. A 0 leaves the choice to the back end.

    A group's *rows* are its (query, head) pairs for one KV head, query by query. A program takes
    `rows` of them, padded to a power of two of at least 16, and gathers `keys` keys a step.
    """

    rows: int = 0
    keys: int = 0
    splits: int = 0  # programs that share a stream; their results are merged
    warps: int = 0
    stages: int = 0
    search: int = 0  # 1 replaces all of these by those that a trial finds fastest


class StreamCall(NamedTuple):
    """What a back end is given. Last dimensions are contiguous, and nothing is empty."""

    q: torch.Tensor  # [B, Hq, Sq, D]
    k: torch.Tensor  # [B, Hkv, Sk, D]
    v: torch.Tensor  # [B, Hkv, Sk, Dv]
    q_extra: torch.Tensor | None  # [B, Hq, Sq, E]: further channels of the score
    k_extra: torch.Tensor | None  # [B, Hkv, Sk, E]; the head stride may be 0
    streams: Streams  # `starts` and `cuts` are expanded to [B, groups, Hkv, n]; `covered` is set
    scale: float  # positive
    softcap: float  # 0 for none
    tile: Tile

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.q.shape[1] // self.k.shape[1]

    @property
    def widest(self) -> int:
        """The channels of a score or of a value, whichever has more."""
        extra = 0 if self.k_extra is None else self.k_extra.shape[3]
        return max(self.k.shape[3] + extra, self.v.shape[3])

    @property
    def v_is_k(self) -> bool:
        """Whether v is the leading channels of k, so that one load serves both."""
        k, v = self.k, self.v
        same_steps = all(k.stride(i) == v.stride(i) or k.shape[i] == 1 for i in range(3))
        return k.data_ptr() == v.data_ptr() and same_steps and v.shape[3] <= k.shape[3]
