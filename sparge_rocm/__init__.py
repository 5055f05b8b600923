"""Block-sparse attention for AMD MI300X, other GPUs and the CPU.

out = sparge_rocm.attn(q, k, v, is_causal=True, topk=0.4)
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from sparge_rocm import _old_modules
from sparge_rocm._version import __version__ as __version__

if TYPE_CHECKING:
    from sparge_rocm._api.attn import attn, backend_for, predict, warmup, workspace_size
    from sparge_rocm._api.indexed import index_attn, sparse_mla
    from sparge_rocm._api.merge import merge_attn
    from sparge_rocm._api.qsa import qsa_attn, qsa_select
    from sparge_rocm._api.ranges import range_attn
    from sparge_rocm._api.varlen import attn_varlen
    from sparge_rocm._calibration.config_file import load_configs, save_configs
    from sparge_rocm._calibration.search import calibrate
    from sparge_rocm._core.config import SpargeConfig
    from sparge_rocm._patterns.block_pattern import BlockPattern
    from sparge_rocm._patterns.range_plan import RangePlan
    from sparge_rocm._patterns.token_order import TokenOrder

__all__ = [
    "BlockPattern",
    "RangePlan",
    "SpargeConfig",
    "TokenOrder",
    "attn",
    "attn_varlen",
    "backend_for",
    "calibrate",
    "index_attn",
    "load_configs",
    "merge_attn",
    "predict",
    "qsa_attn",
    "qsa_select",
    "range_attn",
    "save_configs",
    "sparse_mla",
    "warmup",
    "workspace_size",
]

_HOMES = {
    "BlockPattern": "_patterns.block_pattern",
    "RangePlan": "_patterns.range_plan",
    "SpargeConfig": "_core.config",
    "TokenOrder": "_patterns.token_order",
    "attn": "_api.attn",
    "attn_varlen": "_api.varlen",
    "backend_for": "_api.attn",
    "calibrate": "_calibration.search",
    "index_attn": "_api.indexed",
    "load_configs": "_calibration.config_file",
    "merge_attn": "_api.merge",
    "predict": "_api.attn",
    "qsa_attn": "_api.qsa",
    "qsa_select": "_api.qsa",
    "range_attn": "_api.ranges",
    "save_configs": "_calibration.config_file",
    "sparse_mla": "_api.indexed",
    "warmup": "_api.attn",
    "workspace_size": "_api.attn",
}
_SUBPACKAGES = ("codegen", "compat", "distributed", "emulator", "integrations", "reference")


def __getattr__(name: str) -> Any:
    """Import on first use: `doctor` and `codegen` run in processes that must not load torch."""
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for public, home in _HOMES.items():
        globals()[public] = getattr(importlib.import_module(f"{__name__}.{home}"), public)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_old_modules.register()
if "torch" in sys.modules:  # then it costs nothing, and `import sparge_rocm` registers the ops
    __getattr__("attn")
