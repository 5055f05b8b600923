"""`redirect_sdpa`."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from sparge_rocm._core.util import warn_once
from sparge_rocm.integrations import _recompute

if TYPE_CHECKING:
    from sparge_rocm.integrations._scheduled import Scheduled


@contextlib.contextmanager
def redirect_sdpa(
    model: torch.nn.Module | None = None,
    *,
    dense_steps: float = 0,
    dense_last_steps: float = 0,
    num_steps: int | None = None,
    reuse_patterns: int = 0,
    reuse_orders: int = 0,
    timestep: str | None = None,
    **settings: Any,
) -> Iterator["Scheduled"]:
    """Within the block, this thread's `scaled_dot_product_attention` calls run sparse.

    Calls that `attn` cannot thin out run dense, as do single queries and cross-attention to a
    sequence of another length. A gradient checkpoint recomputes as it first ran, inside the block
    or after.

    Args:
        model: Name each layer by the path of the module that calls SDPA. Without a model, the
            calls in the block are numbered from 0.
        dense_steps: This and the arguments up to `timestep` are the schedule of
            `diffusers.patch`. They need the model, whose calls tell the steps apart.
        settings: The arguments of `Layers`.
    """
    # These import torch's compiler, and with it Triton.
    from sparge_rocm.integrations._named import Named
    from sparge_rocm.integrations._schedule import Schedule
    from sparge_rocm.integrations._scheduled import Scheduled
    from sparge_rocm.integrations._sdpa import save_redirects

    layers = Scheduled(**settings)
    schedule = Schedule(dense_steps, dense_last_steps, num_steps, reuse_patterns, reuse_orders)
    layers._schedule = schedule
    if not isinstance(model, torch.nn.Module | None):
        raise TypeError(
            f"model is a {type(model).__name__}; it must be a torch.nn.Module, such as a "
            "pipeline's transformer. Settings are passed by keyword."
        )
    if model is None and (schedule.counts or timestep is not None):
        raise ValueError(
            "a schedule reads the timestep from the model's calls, but model is None; pass the "
            "denoiser, as in redirect_sdpa(pipeline.transformer, dense_steps=10)"
        )
    schedule.follow(None)
    _recompute.preserve(save_redirects)
    _recompute.watch_functions()  # those round the block will enter it again themselves
    mode = Named(layers, model, timestep)
    with mode.following(), mode:
        yield layers
    if not mode.reached:
        warn_once("redirect_sdpa saw no scaled_dot_product_attention call on this thread")
    elif unused := layers._unknown(mode.seen):
        warn_once(f"no attention ran in {unused}, which configs or dense_layers name")
