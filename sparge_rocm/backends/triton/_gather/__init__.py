"""Triton kernels that gather streams of keys into full tiles."""

import functools
from collections.abc import Callable, Sequence

import torch

from sparge_rocm._streams import StreamCall
from sparge_rocm.backends._workspace import carve, total_bytes
from sparge_rocm.backends.triton._device import (
    MAX_POSITION,
    device_for,
    device_refusal,
    scale_refusal,
)
from sparge_rocm.backends.triton._gather import (
    _backward,
    _forward,
    _hopper,
    _hopper_lists,
    _sweep,
    _tiling,
    _tuning,
)
from sparge_rocm.backends.triton._replay import Recorder, Recording

_SPECIALISED = (_sweep, _hopper, _hopper_lists)  # the first that serves a call takes it
_MAX_CHANNELS = 576


def refusal(call: StreamCall) -> str | None:
    if reason := device_refusal(call.q):
        return reason
    if (channels := call.widest) > _MAX_CHANNELS:
        return f"the head size is {channels}; it takes up to {_MAX_CHANNELS}"
    if reason := scale_refusal(call.scale):
        return reason
    count = max(call.q.shape[:3].numel(), call.k.shape[2], call.streams.starts.shape[3])
    if count > MAX_POSITION:
        return f"the call has {count} rows, keys or entries; it takes up to {MAX_POSITION}"
    return None


def forward(call: StreamCall, out: torch.Tensor, lse: torch.Tensor) -> Callable[..., None] | None:
    """May return a function that repeats the launches, given the call's tensors, out and lse."""
    device, launch = device_for(call.q), functools.partial(_launch, out=out, lse=lse)
    if call.tile.search:
        call = call._replace(tile=_tuning.fastest(call, device, launch))
    return _tuning.run_fitted(call, device, launch) if call.tile.keys else launch(call)


def _launch(call: StreamCall, out: torch.Tensor, lse: torch.Tensor) -> Callable[..., None] | None:
    device = device_for(call.q)
    kernel = next((x for x in _SPECIALISED if x.serves(call, device)), _forward)
    tile = kernel.tiling(call, device)
    buffers = _forward.buffers(call, tile)
    scratch = _sweep.buffers(call, tile) if kernel is _sweep else {}
    workspace = out.new_empty(total_bytes(buffers | scratch), dtype=torch.uint8)
    views = carve(workspace, buffers | scratch)
    # Kernels for AMD are also specialised on the size of a tensor's storage, so none is replayed.
    if device.target.backend == "cuda" and out.is_cuda:
        device = Recorder(device, (*call[:5], *call.streams[:4], out, lse, workspace))
    with device.memory((out, lse, *views.values())):
        results = views.get("outs", out), views.get("lses", lse)
        kernel.attend(call, device, tile, *results, *map(views.get, scratch))
        if buffers:
            _forward.merge(device, views, out, lse)
    if not isinstance(device, Recorder):
        return None
    return functools.partial(_repeat, Recording(out.get_device(), len(workspace), device.launches))


def _repeat(recording: Recording, q: torch.Tensor, *tensors: torch.Tensor | None) -> None:
    size = recording.workspace_bytes
    workspace = q.new_empty(size, dtype=torch.uint8) if size else None
    previous = torch.cuda._exchange_device(recording.device_index)  # a context manager is slower
    try:
        recording.replay((q, *tensors, workspace))
    finally:
        torch.cuda._maybe_exchange_device(previous)


def backward(
    call: StreamCall,
    out: torch.Tensor,
    lse: torch.Tensor,
    d_out: torch.Tensor,
    d_lse: torch.Tensor | None,
    gradients: Sequence[torch.Tensor],
    deterministic: bool,
) -> None:
    device = device_for(call.q)
    like_lse = torch.empty_strided(lse.shape, lse.stride(), dtype=lse.dtype, device=lse.device)
    saved = (out, lse, d_out, like_lse.zero_() if d_lse is None else like_lse.copy_(d_lse))
    tile = _tiling.backward_tiling(call, device)
    _backward.run(call, device, tile, saved, gradients, deterministic)
