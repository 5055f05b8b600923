"""Block-sparse attention for AMD MI300X, other GPUs and the CPU.

out = sparge_rocm.attn(q, k, v, is_causal=True, topk=0.4)
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sparge_rocm._api import attn, backend_for, predict, warmup, workspace_size
    from sparge_rocm._calibrate import calibrate
    from sparge_rocm._config import SpargeConfig
    from sparge_rocm._config_file import load_configs, save_configs
    from sparge_rocm._index import index_attn
    from sparge_rocm._merge import merge_attn
    from sparge_rocm._mla import sparse_mla
    from sparge_rocm._pattern import BlockPattern
    from sparge_rocm._qsa import qsa_attn, qsa_select
    from sparge_rocm._ranges import RangePlan, range_attn
    from sparge_rocm._token_order import TokenOrder

__all__ = [
    "BlockPattern",
    "RangePlan",
    "SpargeConfig",
    "TokenOrder",
    "attn",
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

_HOMES = (
    "_api",
    "_calibrate",
    "_config_file",
    "_index",
    "_merge",
    "_mla",
    "_qsa",
    "_ranges",
    "_token_order",
)
_SUBPACKAGES = ("codegen", "compat", "distributed", "emulator", "integrations", "reference")


def __getattr__(name: str) -> Any:
    """Import on first use: `doctor` and `codegen` run in processes that must not load torch."""
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for home in _HOMES:
        defined = vars(importlib.import_module(f"{__name__}.{home}"))
        globals().update({public: defined[public] for public in __all__ if public in defined})
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if "torch" in sys.modules:  # then it costs nothing, and `import sparge_rocm` registers the ops
    __getattr__("attn")
