"""Which of a batch's requests go sparse. All of it is read from vLLM's copies on the host."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch

from sparge_rocm._core.break_even import BreakEven


class Requests(NamedTuple):
    """As `attn_varlen` takes them."""

    cu_seqlens_q: torch.Tensor
    seqused_k: torch.Tensor
    block_table: torch.Tensor
    max_seqlen_q: int
    max_seqlen_k: int

    @classmethod
    def of(cls, batch: Any) -> "Requests":
        tables = batch.query_start_loc, batch.seq_lens, batch.block_table_tensor
        return cls(*tables, batch.max_query_len, batch.max_seq_len)


class Run(NamedTuple):
    """Neighbouring requests, which are all long or all short."""

    is_long: bool
    tokens: slice  # of the whole batch's
    batch: Any  # a CommonAttentionMetadata of their own


def split(batch: Any, break_even: BreakEven) -> list[Run]:
    """The runs of a CommonAttentionMetadata, or none if no request is long.

    vLLM puts decodes first, so most batches with a long request have two.
    """
    if batch.max_query_len < break_even.queries or batch.max_seq_len < break_even.keys:
        return []
    starts = batch.query_start_loc_cpu.numpy()[: batch.num_reqs + 1].astype(np.int64)
    count = int(np.searchsorted(starts, starts[-1]))  # without the empty requests that pad a batch
    queries = np.diff(starts)[:count]
    keys = batch.seq_lens_cpu_upper_bound.numpy()[:count]  # exact, except for decodes
    is_long = np.zeros(count, dtype=bool)
    for request in np.flatnonzero(queries >= break_even.queries):
        is_long[request] = break_even.is_reached(int(queries[request]), int(keys[request]))
    if not is_long.any():
        return []
    runs = []
    edges = [0, *(np.flatnonzero(np.diff(is_long)) + 1).tolist(), count]
    for first, stop in itertools.pairwise(edges):
        requests, tokens = slice(first, stop), slice(int(starts[first]), int(starts[stop]))
        if tokens.start == tokens.stop:
            continue
        # The tables are copies, since Triton compiles anew for an address that is not aligned.
        own = type(batch)(
            query_start_loc=batch.query_start_loc[first : stop + 1] - tokens.start,
            query_start_loc_cpu=batch.query_start_loc_cpu[first : stop + 1] - tokens.start,
            seq_lens=batch.seq_lens[requests].clone(),
            seq_lens_cpu_upper_bound=batch.seq_lens_cpu_upper_bound[requests],
            block_table_tensor=batch.block_table_tensor[requests].clone(),
            slot_mapping=batch.slot_mapping[tokens],
            num_reqs=stop - first,
            num_actual_tokens=tokens.stop - tokens.start,
            max_query_len=int(queries[requests].max()),
            max_seq_len=int(keys[requests].max()),
        )
        runs.append(Run(bool(is_long[first]), tokens, own))
    return runs


def obstacle(batch: Any) -> str | None:
    """What keeps a whole batch dense."""
    if batch.causal is not True:
        return "attention that is not causal"
    if any((batch.mm_req_doc_ranges or {}).values()):
        return "image tokens that see each other"
    if batch.rswa_prefix_lens is not None:
        return "a reference sliding window"
    if batch.seq_lens_cpu_upper_bound is None:
        return "lengths that only the device knows"
    return None
