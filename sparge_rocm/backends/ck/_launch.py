"""Describe a call to the extension and queue its kernels."""

import contextlib
from collections.abc import Sequence

import torch

from sparge_rocm import _C
from sparge_rocm._call import Call
from sparge_rocm.backends import _constants
from sparge_rocm.backends.ck._device import device_of, simulator_of
from sparge_rocm.backends.ck._plan import Plan, problem_of
from sparge_rocm.backends.ck._support import strides_of

_DROPPED, _FILLED = 0, 3  # of TileKind in hip_csrc/attention_args.hpp


class _Inputs:
    """Turns what the kernels read into addresses, and remembers the tensors."""

    def __init__(self, device: torch.device) -> None:
        self.tensors: list[torch.Tensor] = []
        self._device = device

    def address(self, tensor: torch.Tensor | None) -> int:
        if tensor is None:
            return 0
        self.tensors.append(tensor)
        return tensor.data_ptr()

    def view(self, tensor: torch.Tensor | None) -> _C.View:
        return _C.View(self.address(tensor), () if tensor is None else strides_of(tensor))

    def threshold(self, values: Sequence[float]) -> _C.Threshold:
        value = _constants.per_head(values, self._device)
        if isinstance(value, torch.Tensor):
            return _C.Threshold(table=self.address(value))
        return _C.Threshold(value=value)

    def head_remap(self, heads: tuple[int, ...] | None) -> int:
        return self.address(_constants.table(heads, torch.int32, self._device)) if heads else 0


def run(
    call: Call, workspace: torch.Tensor, outputs: tuple[torch.Tensor, torch.Tensor] | None = None
) -> None:
    """Choose the blocks and, if the call has a V, attend over them into `outputs`: (out, lse)."""
    device = device_of(call.q.device)
    assert device is not None
    plan, inputs = Plan.of(call), _Inputs(device.memory)
    kernels = iter(device.kernels(plan.specs))
    remaps = [inputs.head_remap(group.heads) for group in plan.groups]
    arguments = _arguments(call, inputs)
    arguments.workspace, arguments.stream = workspace.data_ptr(), device.stream
    if outputs is not None:
        out, lse = outputs
        arguments.out, arguments.lse = _C.View(out.data_ptr(), strides_of(out)), lse.data_ptr()
    launcher = _C.Launcher(plan.problem, arguments)

    with contextlib.ExitStack() as stack:
        if (simulator := simulator_of(device.memory)) is not None:
            writes = [*buffers(call, workspace).values(), *(outputs or ())]
            stack.enter_context(simulator.memory(inputs.tensors, writes))
        for stage in plan.stages:
            stage.launch(launcher, next(kernels))
        for group, remap in zip(plan.groups, remaps, strict=True):
            launcher.attention(next(kernels), remap, len(group.heads or range(call.heads_q)))


def buffers(call: Call, workspace: torch.Tensor) -> dict[str, torch.Tensor]:
    """The bytes of each buffer in the workspace, by its name in hip_csrc/host/workspace.hpp."""
    layout = problem_of(call).workspace_layout()
    return {name: workspace[start:stop] for name, (start, stop) in layout.items()}


def kept_blocks(call: Call, workspace: torch.Tensor) -> torch.Tensor:
    """After `run`: a new bool [B, Hq, Nq, Nk] tensor."""
    start, stop = problem_of(call).workspace_layout()["map"]
    kinds = workspace[start:stop].view(call.map_shape)
    return (kinds != _DROPPED) & (kinds != _FILLED)


def _arguments(call: Call, inputs: _Inputs) -> _C.Arguments:
    options, arguments = call.options, _C.Arguments()
    arguments.q, arguments.k, arguments.v = map(inputs.view, (call.q, call.k, call.v))
    arguments.key_mask, arguments.keep = map(inputs.view, (call.key_mask, call.keep))
    arguments.scale, arguments.tilt_scale = options.scale, call.tilt_scale
    arguments.band_low, arguments.band_high, arguments.diagonal = call.band
    arguments.causal = call.causal
    arguments.by_mass = options.by_mass
    arguments.attention_sink = options.attention_sink
    arguments.keep_diagonal = options.keep_diagonal
    arguments.round_up = options.round_up
    arguments.amount = inputs.threshold(options.amount)
    arguments.sim_threshold = inputs.threshold(options.sim_threshold)
    arguments.pv_threshold = inputs.threshold(options.pv_threshold)
    spans = _constants.token_spans(options.dense_tokens, call.q.device)
    arguments.dense_tokens = inputs.address(spans)
    arguments.dense_spans = len(options.dense_tokens) // 2
    return arguments
