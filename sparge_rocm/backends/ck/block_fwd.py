"""Prediction and the forward pass over whole blocks: what the CK kernels can serve."""

from collections.abc import Iterator

import torch

from sparge_rocm import _C
from sparge_rocm._core.problem import BlockProblem, strides_of
from sparge_rocm.backends.ck import hip, self_check, wave_shape
from sparge_rocm.backends.ck.device import device_of
from sparge_rocm.backends.ck.launch import DTYPE_NAMES, Launches
from sparge_rocm.backends.kernel import OutOfScope, Plan
from sparge_rocm.codegen._compiler import ARCHITECTURES
from sparge_rocm.codegen._prediction import HEAD_DIMS, TILES

_MAX_TOKENS = 2**29  # kernels add a few token numbers in 32 bits
_MIN_SCALE, _MAX_SCALE = 1e-30, 1e30  # its fp32 multiples must neither vanish nor overflow
_TOKEN_ALIGNMENT = 4  # bytes: loads that go straight to LDS move dwords


def unsupported(problem: BlockProblem) -> str | None:
    if problem.q_to_kv is not None:
        return OutOfScope(
            "it has ranges or a mask_mod, and CK takes whole blocks; use backend='triton'"
        )
    if reason := _unsupported_device(problem) or next(_limits_exceeded(problem), None):
        return reason
    return self_check.failure(problem) if problem.options.backend == "auto" else None


def plan(problem: BlockProblem) -> Plan:
    launches = Launches(problem, prefers_mfma16=wave_shape.prefers_mfma16)
    return Plan(launches.workspace_bytes, launches.run)


def _unsupported_device(problem: BlockProblem) -> str | None:
    needs = f"CK needs an AMD GPU ({' or '.join(ARCHITECTURES)})"
    if (device := device_of(problem.q.device)) is not None:
        return None if device.arch in ARCHITECTURES else f"q is on a {device.arch}, and {needs}"
    cause = hip.missing_device() or "move q, k and v to it"
    return (
        f"q is on {problem.q.device}, and {needs}: {cause}. "
        "Without one, use backend='auto', or CPU tensors inside sparge_rocm.emulator.emulate()"
    )


def _limits_exceeded(problem: BlockProblem) -> Iterator[str]:
    options = problem.options
    if problem.q.dtype not in DTYPE_NAMES:
        yield f"q has dtype {problem.q.dtype}; use torch.float16 or torch.bfloat16"
    if problem.head_dim not in HEAD_DIMS:
        yield f"q has head size {problem.head_dim}; use {' or '.join(map(str, HEAD_DIMS))}"
    if problem.v is not None and problem.v.shape[3] != problem.head_dim:
        yield f"v has head size {problem.v.shape[3]}; it must equal q's, {problem.head_dim}"
    if (tile := (options.block_m, options.block_n)) not in TILES.items():
        yield f"(block_m, block_n) is {tile}; use {' or '.join(map(str, TILES.items()))}"
    if not _MIN_SCALE <= options.scale <= _MAX_SCALE:
        yield f"scale={options.scale}; use a magnitude from {_MIN_SCALE} to {_MAX_SCALE}"
    for name, tensor in (("q", problem.q), ("k", problem.k), ("v", problem.v)):
        if tensor is not None:
            yield from _layout_problems(name, tensor, max(tile))


def _layout_problems(name: str, tensor: torch.Tensor, block: int) -> Iterator[str]:
    batch, heads, tokens, _ = tensor.shape
    if tokens > _MAX_TOKENS:
        yield f"{name} has {tokens} tokens; use at most {_MAX_TOKENS}"
    # No kernel has more than two threads for each token of a block.
    if 2 * batch * heads * (tokens + block) > _C.MAX_THREADS:
        yield f"{name} has shape {tuple(tensor.shape)}, too large for one grid; split the batch"
    strides = strides_of(tensor)[:3]
    remedy = f"pass {name}.clone(memory_format=torch.contiguous_format)"
    if strides[2] > _C.MAX_TOKEN_STRIDE:
        yield f"{name} has a token stride of {strides[2]}, above {_C.MAX_TOKEN_STRIDE}; {remedy}"
    offsets = (tensor.data_ptr(), *(stride * tensor.itemsize for stride in strides))
    if any(offset % _TOKEN_ALIGNMENT for offset in offsets):
        yield (
            f"{name} has an odd stride or storage offset, but its tokens must start on multiples "
            f"of {_TOKEN_ALIGNMENT} bytes; {remedy}"
        )
