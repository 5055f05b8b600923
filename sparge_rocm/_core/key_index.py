"""The pattern that every gather kernel reads."""

from typing import NamedTuple

import torch

from sparge_rocm._core.util import SymInt


class KeyIndex(NamedTuple):
    """For each *group* of consecutive queries, the list of keys that are gathered for it.

    An entry is the first token of a run of `run_length` keys. A key that is listed twice counts
    twice. Keys that no group lists are never read. All query heads of a KV head share its lists.

    Without `groups`, group g has the `group_size` queries from `g * group_size` on, and all of row
    g of `indices`. A negative entry is skipped, and so is any key past the end of k.

    With `groups`, keys are not checked and must exist, unless their entry has a box. The five
    columns of `groups[g]` are:

    - `q_start` and `q_stop`: its queries. Groups hold at most `group_size`, may be empty, and tile
      range(`covered`) in any order. Queries from `covered` on see nothing.
    - `begin`, `full_end` and `end`: its entries in its row of `indices`, or in the only row. Every
      query of the group sees every key of the entries before `full_end`.

    At most one of two tables, each with the shape and strides of `indices`, masks the others:

    - `query_bits`: bit i says that query i of the group sees the run. Then no entry is full, and
      `group_size` is at most 32.
    - `box_ids`: a row of `boxes`, which are those of a `BlockLut` from queries to keys.
    """

    indices: torch.Tensor  # int32 or int64 [B|1, groups|1, Hk|1, n]; leading 1s may be left out
    groups: torch.Tensor | None = None  # contiguous int32 [groups, 5]
    query_bits: torch.Tensor | None = None  # int32
    box_ids: torch.Tensor | None = None  # int32
    boxes: torch.Tensor | None = None  # contiguous int32 [M, 6]
    group_size: SymInt = 1
    run_length: int = 1
    covered: SymInt | None = None  # None is every query
    diagonal: SymInt | None = None  # skip keys past `query + diagonal`; only for groups of 1
