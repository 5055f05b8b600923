"""The tokens that lie in a plan's tiles, but in none of its slices.

They may hold anything, and a weight of zero does not keep NaN out of a product.
"""

from typing import NamedTuple

import torch

from sparge_rocm._core.block_lut import BlockLut
from sparge_rocm._patterns.slices import FAR


class Coverage(NamedTuple):
    key_edges: torch.Tensor  # where each span of seen keys starts, and where it stops
    clean_queries: int  # a call with no more than this many has no such query
    clean_keys: int

    @classmethod
    def of(cls, q_to_kv: BlockLut, kv_to_q: BlockLut, block: int) -> "Coverage":
        queries, keys = _spans(q_to_kv, block), _spans(kv_to_q, block)
        return cls(keys.flatten(), _first_gap(queries, block), _first_gap(keys, block))

    def key_mask(self, seq_k: int) -> torch.Tensor | None:
        """Key padding, [1, Sk], if a call needs it."""
        if seq_k <= self.clean_keys:
            return None
        keys = torch.arange(seq_k, device=self.key_edges.device)
        return (torch.bucketize(keys, self.key_edges, right=True) & 1).bool()[None]


def _spans(lut: BlockLut, block: int) -> torch.Tensor:
    """[n, 2] in ascending order: the owners' tokens that keep a cell. The boxes are tight."""
    assert lut.boxes is not None
    full = lut.counts[0, 0, :, 0].nonzero() * block
    spans = torch.cat([torch.cat([full, full + block], 1), lut.boxes[:, :2]])
    starts, stops = (x.sort().values for x in spans.unbind(1))
    breaks = torch.nn.functional.pad(starts[1:] > stops[:-1], (1, 1), value=True)
    return torch.stack([starts[breaks[:-1]], stops[breaks[1:]]], 1)


def _first_gap(spans: torch.Tensor, block: int) -> int:
    """A call has a token outside the spans, in a tile that they use, if it is longer than this."""
    beside = spans - spans.new_tensor([1, 0])
    return int(beside.where(spans % block != 0, FAR).min())
