"""Sparse attention in existing models: `transformers`, `diffusers`, `xdit` and `redirect_sdpa`."""

import importlib
from typing import TYPE_CHECKING, Any

from sparge_rocm.integrations._layers import Layers
from sparge_rocm.integrations._redirect import redirect_sdpa

if TYPE_CHECKING:
    from sparge_rocm.integrations._diffusion.compare import Comparison, compare

__all__ = ["Comparison", "Layers", "compare", "redirect_sdpa"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that only those who have transformers need it."""
    if name in ("diffusers", "transformers", "xdit"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in ("Comparison", "compare"):  # these import torch's compiler, and with it Triton
        return getattr(importlib.import_module(f"{__name__}._diffusion.compare"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
