"""Qwen Sparse Attention over packed documents: the indexer, and attention over its lists."""

from sparge_rocm._qsa._attend import qsa_attn
from sparge_rocm._qsa._select import qsa_select

__all__ = ["qsa_attn", "qsa_select"]
