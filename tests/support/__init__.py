"""Inputs and assertions that the tests share."""

from sparge_rocm._core.util import relative_l1
from support.assertions import assert_attends, assert_selects
from support.inputs import (
    cells_of,
    clustered_qkv,
    key_padding,
    random_pattern,
    random_qkv,
    real_qkv,
)

__all__ = [
    "assert_attends",
    "assert_selects",
    "cells_of",
    "clustered_qkv",
    "key_padding",
    "random_pattern",
    "random_qkv",
    "real_qkv",
    "relative_l1",
]
