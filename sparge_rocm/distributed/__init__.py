"""Attention over a sequence that is split across the ranks of a `torch.distributed` group."""

from sparge_rocm.distributed._ring import ring_attn
from sparge_rocm.distributed._ulysses import kept_blocks, ulysses_attn

__all__ = ["kept_blocks", "ring_attn", "ulysses_attn"]
