"""Attention over ranges of queries and keys: checked, then lowered to tiles or to streams."""

from sparge_rocm._ranges._attend import range_attn
from sparge_rocm._ranges._plan import RangePlan

__all__ = ["RangePlan", "range_attn"]
