"""Repeat the launches of a kind of call without planning or specialising them again.

Working out the launches takes several times longer than issuing them, and for a few thousand
tokens longer than the kernels run. Calls of one kind differ only in their tensors' addresses.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
import triton

from sparge_rocm._call import Call
from sparge_rocm.backends.triton._device import Device
from sparge_rocm.backends.triton._plan import Operand

_MAX_KINDS = 256

Tensors = Sequence[torch.Tensor | None]
"""A call's inputs and outputs, each a distinct object, and last its workspace."""

_Binder = Callable[[list[int]], object]


class _Address(NamedTuple):
    value: int

    def data_ptr(self) -> int:
        return self.value


class _Descriptor(NamedTuple):
    """As much of a tensor descriptor as a launch reads."""

    base: _Address
    shape: list[int]
    strides: list[int]
    padding: str = "zero"


class _Launch(NamedTuple):
    kernel: Any  # compiled
    programs: int
    arguments: list[object]
    binders: dict[int, _Binder]  # by position; they make an argument from the tensors' addresses


class Recording(NamedTuple):
    device_index: int
    workspace_bytes: int
    launches: list[_Launch]

    def replay(self, tensors: Tensors) -> None:
        addresses = [0 if x is None else x.data_ptr() for x in tensors]
        stream = triton.runtime.driver.active.get_current_stream(self.device_index)
        watched = getattr(triton.knobs.runtime.launch_enter_hook, "calls", True)
        for kernel, programs, constants, binders in self.launches:
            arguments = constants.copy()
            for position, bind in binders.items():
                arguments[position] = bind(addresses)
            if watched:  # as by Triton's profiler; describing a launch to it takes time
                kernel[programs, 1, 1](*arguments, stream=stream)
            else:
                target = (stream, kernel.function, kernel.packed_metadata)
                kernel.run(programs, 1, 1, *target, None, None, None, *arguments)


_recordings: dict[Hashable, Recording] = {}


def inputs(call: Call) -> Tensors:
    return call.q, call.k, call.v, call.key_mask, call.keep, *(call.rows or ())


def find(call: Call) -> Recording | None:
    return _recordings.get(call.kind)


def distinct(call: Call) -> Call:
    """The call with one object for each of q, k and v, even if the user passed one for all."""
    return dataclasses.replace(call, q=call.q.detach(), k=call.k.detach())


class Recorder(Device):
    """A GPU that remembers what it launches. It keeps no reference to the call's tensors."""

    def __init__(self, device: Device, tensors: Tensors) -> None:
        super().__init__(device.target, device.processors)
        self._tensors = tensors
        self.launches: list[_Launch] = []

    def launch(self, kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
        compiled = kernel[(programs,)](*arguments, **options)
        values = [*arguments, *(options[name] for name in kernel.arg_names[len(arguments) :])]
        binders = {i: bind for i, x in enumerate(values) if (bind := self._binder(x))}
        constants = [None if i in binders else x for i, x in enumerate(values)]
        self.launches.append(_Launch(compiled, programs, constants, binders))

    def save(self, call: Call, workspace_bytes: int) -> None:
        if len(_recordings) >= _MAX_KINDS:
            _recordings.clear()
        _recordings[call.kind] = Recording(call.q.device.index, workspace_bytes, self.launches)

    def _binder(self, value: Any) -> _Binder | None:
        if isinstance(value, torch.Tensor):
            return self._locate(value)
        if isinstance(value, Operand):
            locate, strides = self._locate(value.data), value[1:]
            return lambda addresses: (locate(addresses), *strides)
        if not hasattr(value, "block_shape"):
            return None
        locate, shape, strides = self._locate(value.base), value.shape, value.strides
        return lambda addresses: _Descriptor(_Address(locate(addresses)), shape, strides)

    def _locate(self, x: torch.Tensor) -> Callable[[list[int]], int]:
        for index, known in enumerate(self._tensors):
            if x is known:
                return lambda addresses: addresses[index]
        workspace = self._tensors[-1]
        assert workspace is not None
        offset = x.data_ptr() - workspace.data_ptr()
        if 0 <= offset < workspace.numel():
            return lambda addresses: addresses[-1] + offset
        return lambda addresses: x.data_ptr()  # a constant table
