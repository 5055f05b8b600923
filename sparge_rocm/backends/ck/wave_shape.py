"""The choice between 32 x 32 and 16 x 16 MFMAs, which only a timing on the device can make.

The smaller ones take more cycles but may draw less power, and power limits an MI300X.
"""

import os

from sparge_rocm._core.problem import BlockProblem
from sparge_rocm.codegen import _attention

VARIABLE = "SPARGE_ROCM_MFMA"


def has_mfma16(problem: BlockProblem) -> bool:
    attends = problem.v is not None and problem.q_to_kv is None
    return attends and _attention.has_mfma16(problem.head_dim, problem.options.quant)


def required_size() -> str | None:
    size = os.environ.get(VARIABLE) or None
    if size not in ("16", "32", None):
        raise ValueError(f"{VARIABLE}={size!r} must be 16, 32 or unset")
    return size


def prefers_mfma16(problem: BlockProblem) -> bool:
    return has_mfma16(problem) and required_size() == "16"
