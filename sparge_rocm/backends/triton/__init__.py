"""Triton kernels for AMD and NVIDIA GPUs, with a Gluon attention kernel on Hopper."""

import torch

from sparge_rocm._call import Backward, Call
from sparge_rocm.backends._workspace import total_bytes
from sparge_rocm.backends.triton import _attend, _backward, _choose, _hopper, _pool, _replay
from sparge_rocm.backends.triton._device import (
    MAX_POSITION,
    device_for,
    device_refusal,
    scale_refusal,
)
from sparge_rocm.backends.triton._plan import MAX_TOKEN_STRIDE, Plan

__all__: list[str] = []


def refusal(call: Call) -> str | None:
    if reason := device_refusal(call.q):
        return reason
    options, device = call.options, device_for(call.q)
    if call.head_dim > 256:
        return f"the head size is {call.head_dim}; it takes up to 256"
    if call.head_dim > 128 and (options.quant, options.pv_skip) != ("none", "none"):
        return f"the head size is {call.head_dim}; quant and pv_skip take up to 128"
    if call.v is not None and call.v.shape[3] != call.head_dim:
        return f"v's head size is {call.v.shape[3]}; it must equal q's, {call.head_dim}"
    if options.quant == "int8_fp8" and device.fp8 is None:
        return f"quant='int8_fp8' needs fp8, which {device.name} lacks; use quant='int8'"
    if reason := scale_refusal(options.scale):
        return reason
    for name, x in (("q", call.q), ("k", call.k), ("v", call.v)):
        if x is not None and x.shape[2] > 1 and x.stride(2) > MAX_TOKEN_STRIDE:
            return f"{name}'s tokens are {x.stride(2)} elements apart; pass a contiguous copy"
    if max(call.seq_q, call.seq_k) > MAX_POSITION:
        return f"the call has {max(call.seq_q, call.seq_k)} tokens; it takes up to {MAX_POSITION}"
    return None


def workspace_bytes(call: Call) -> int:
    recording = _replay.find(call)
    return recording.workspace_bytes if recording else total_bytes(_plan(call).buffers)


def predict(call: Call, workspace: torch.Tensor) -> torch.Tensor:
    plan = _plan(call)
    buffers = plan.carve(workspace)
    buffers["keep"] = torch.zeros(call.map_shape, dtype=torch.bool, device=call.q.device)
    with plan.device.memory(buffers.values()):
        _pool.run(plan, buffers)
        _choose.predict(plan, buffers)
    return buffers["keep"]


def attend(call: Call, workspace: torch.Tensor, out: torch.Tensor, lse: torch.Tensor) -> None:
    if recording := _replay.find(call):
        recording.replay((*_replay.inputs(call), out, lse, workspace))
        return
    plan = _plan(_replay.distinct(call))
    # Kernels for AMD are also specialised on the size of a tensor's storage, so none is replayed.
    if plan.device.target.backend != "cuda" or not call.q.is_cuda:
        _attend_as_planned(plan, workspace, out, lse)
        return
    tensors = (*_replay.inputs(plan.call), out, lse, workspace)
    plan.device = recorder = _replay.Recorder(plan.device, tensors)
    _attend_as_planned(plan, workspace, out, lse)
    recorder.save(call, total_bytes(plan.buffers))


def backward(problem: Backward) -> None:
    if problem.d_out.stride(2) > MAX_TOKEN_STRIDE:
        problem = problem._replace(d_out=problem.d_out.contiguous())
    device = device_for(problem.call.q)
    run = _hopper.backward if _hopper.serves_backward(problem, device) else _backward.run
    run(problem, device)


def _attend_as_planned(
    plan: Plan, workspace: torch.Tensor, out: torch.Tensor, lse: torch.Tensor
) -> None:
    buffers = plan.carve(workspace)
    with plan.device.memory((*buffers.values(), out, lse)):
        _pool.run(plan, buffers)
        if plan.predicts:
            _choose.predict(plan, buffers)
        _choose.list_kept(plan, buffers)
        kernel = _hopper if plan.on_hopper else _attend
        kernel.run(plan, buffers, out, lse)


def _plan(call: Call) -> Plan:
    device = device_for(call.q)
    return Plan(call, device, _hopper.serves(call, device))
