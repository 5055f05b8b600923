"""Pick the back end for a call."""

import functools
import importlib
from collections.abc import Callable
from typing import cast

import torch

from sparge_rocm import _notice
from sparge_rocm._call import Call
from sparge_rocm.backends._base import Backend
from sparge_rocm.backends._simulation import simulated_device

Refusal = Callable[[str], str | None]
"""Why the back end of this name cannot serve a call. It may import that back end."""


def choose(call: Call) -> tuple[str, Backend]:
    """The named back end, or for "auto" the fastest one that supports the call."""
    name = choose_among(
        call.options.backend,
        call.q.device,
        lambda name: _load(name).refusal(call),
        with_ck=call.rows is None,
    )
    return name, _load(name)


def choose_backward(call: Call) -> Backend:
    named, device = call.options.backend, call.q.device
    return _load(choose_among_backward(named, device, lambda name: _load(name).refusal(call)))


def choose_among_backward(named: str, device: torch.device, refusal: Refusal) -> str:
    """The forward pass's back end may not serve: CK has no backward pass, and emulation ends."""
    if named == "ck" or (named == "triton" and refusal(named)):
        named = "auto"
    return choose_among(named, device, refusal)


def choose_among(named: str, device: torch.device, refusal: Refusal, with_ck: bool = False) -> str:
    """`with_ck` says whether "auto" should ask CK, which has kernels for whole blocks only."""
    if named != "auto":
        if reason := _ask(refusal, named):
            raise NotImplementedError(f"backend={named!r} cannot serve this call: {reason}")
        return named
    for name in _accelerated(device):
        if name == "ck" and not with_ck:
            continue
        if not (reason := _ask(refusal, name)):
            return name
        _notice.once(f"using a slower back end, because {name} cannot serve this call: {reason}")
    return "torch"


def _accelerated(device: torch.device) -> tuple[str, ...]:
    """The back ends that beat plain PyTorch on this device, fastest first."""
    if device.type == "cuda":
        return ("ck", "triton") if torch.version.hip else ("triton",)
    return ("ck", "triton") if simulated_device.get() else ()


def _ask(refusal: Refusal, name: str) -> str | None:
    try:
        return refusal(name)
    except ImportError as error:
        return f"it cannot be imported ({error}); install what is missing or use backend='torch'"


@functools.cache
def _load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"sparge_rocm.backends.{name}"))
