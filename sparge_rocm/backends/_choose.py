"""Pick the back end for a call."""

import functools
import importlib
from typing import cast

import torch

from sparge_rocm import _notice
from sparge_rocm._call import Call
from sparge_rocm.backends._base import Backend
from sparge_rocm.backends._simulation import simulated_device


def choose(call: Call) -> tuple[str, Backend]:
    """The named back end, or for "auto" the fastest one that supports the call."""
    named = call.options.backend
    if named != "auto":
        if reason := _refusal(named, call):
            raise NotImplementedError(f"backend={named!r} cannot serve this call: {reason}")
        return named, _load(named)
    for name in _accelerated(call.q.device):
        if not (reason := _refusal(name, call)):
            return name, _load(name)
        _notice.once(f"using a slower back end, because {name} cannot serve this call: {reason}")
    return "torch", _load("torch")


def _accelerated(device: torch.device) -> tuple[str, ...]:
    """The back ends that beat plain PyTorch on this device, fastest first."""
    if device.type == "cuda":
        return ("ck", "triton") if torch.version.hip else ("triton",)
    return ("ck", "triton") if simulated_device.get() else ()


def _refusal(name: str, call: Call) -> str | None:
    try:
        backend = _load(name)
    except ImportError as error:
        return f"it cannot be imported ({error}); install what is missing or use backend='torch'"
    return backend.refusal(call)


@functools.cache
def _load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"sparge_rocm.backends.{name}"))
