"""Sparse attention under xDiT, on one GPU or over its Ulysses and ring.

sparge_rocm.integrations.xdit.patch(pipeline, dense_steps=0.2)
"""

from typing import Any

from sparge_rocm.integrations import diffusers
from sparge_rocm.integrations._diffusion import usp
from sparge_rocm.integrations.diffusers import Patch

__all__ = ["Patch", "patch", "reset", "unpatch"]


def patch(model: Any, **settings: Any) -> Patch:
    """Call it on every rank, with the same settings, once xDiT has built the model.

    Under Ulysses the result is that of one device, and the heads are dealt out by their density.
    Whatever stays dense runs on the attention back end that xDiT was told to use.

    Args:
        model: An initialised `xFuserModelRunner`, an `xDiTParallel`, a pipeline or a transformer.
        settings: Those of `sparge_rocm.integrations.diffusers.patch`.
    """
    usp.refuse_pipefusion()
    return diffusers.patch(_pipeline_of(model), **settings)


def unpatch(model: Any) -> None:
    """Take off the patch that the model has, if any."""
    diffusers.unpatch(_pipeline_of(model))


def reset(model: Any) -> None:
    """As `Patch.reset`, for the patch that the model has, if any."""
    diffusers.reset(_pipeline_of(model))


def _pipeline_of(model: Any) -> Any:
    """Reads `__dict__`, since xDiT's wrappers pass other lookups on."""
    attributes = getattr(model, "__dict__", {})
    if attributes.get("is_initialized") is False:
        raise ValueError(
            f"model is a {type(model).__name__} that has loaded nothing yet; patch it after "
            "initialize()"
        )
    holder = attributes.get("model") if "is_initialized" in attributes else model
    return getattr(holder, "__dict__", {}).get("pipe", model)
