"""What the CK kernels can serve."""

from collections.abc import Iterator

import torch

from sparge_rocm import _C
from sparge_rocm._call import Call
from sparge_rocm.backends.ck import _hip
from sparge_rocm.backends.ck._device import device_of
from sparge_rocm.codegen._compiler import ARCHITECTURES
from sparge_rocm.codegen._prediction import HEAD_DIMS

DTYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}

_MAX_TOKENS = 2**29  # kernels add a few token numbers in 32 bits
_MIN_SCALE, _MAX_SCALE = 1e-30, 1e30  # its fp32 multiples must neither vanish nor overflow
_TOKEN_ALIGNMENT = 4  # bytes: loads that go straight to LDS move dwords


def refusal(call: Call) -> str | None:
    return _device_refusal(call) or next(_limits_exceeded(call), None)


def _device_refusal(call: Call) -> str | None:
    needs = f"CK needs an AMD GPU ({' or '.join(ARCHITECTURES)})"
    if (device := device_of(call.q.device)) is not None:
        return None if device.arch in ARCHITECTURES else f"q is on a {device.arch}, and {needs}"
    return (
        f"q is on {call.q.device}, and {needs}: {_hip.missing_device() or 'move q, k and v to it'}"
        ". Without one, use backend='auto', or CPU tensors inside sparge_rocm.emulator.emulate()"
    )


def _limits_exceeded(call: Call) -> Iterator[str]:
    """Names no size of the call unless it must, since `auto` logs each distinct reason."""
    options = call.options
    if call.rows is not None:
        yield "it has ranges or a mask_mod, and CK takes whole blocks; use backend='triton'"
    if call.q.dtype not in DTYPE_NAMES:
        yield f"q has dtype {call.q.dtype}; use torch.float16 or torch.bfloat16"
    if call.head_dim not in HEAD_DIMS:
        yield f"q has head size {call.head_dim}; use {' or '.join(map(str, HEAD_DIMS))}"
    if call.v is not None and call.v.shape[3] != call.head_dim:
        yield f"v has head size {call.v.shape[3]}; it must equal q's, {call.head_dim}"
    if options.block_n != _C.BLOCK_N:
        yield f"block_n={options.block_n}; use block_n={_C.BLOCK_N}"
    if not _MIN_SCALE <= options.scale <= _MAX_SCALE:
        yield f"scale={options.scale}; use a magnitude from {_MIN_SCALE} to {_MAX_SCALE}"
    for name, tensor in (("q", call.q), ("k", call.k), ("v", call.v)):
        if tensor is not None:
            yield from _layout_problems(name, tensor)


def _layout_problems(name: str, tensor: torch.Tensor) -> Iterator[str]:
    batch, heads, tokens, _ = tensor.shape
    if tokens > _MAX_TOKENS:
        yield f"{name} has {tokens} tokens; use at most {_MAX_TOKENS}"
    # No kernel has more than two threads for each token of a block.
    if 2 * batch * heads * (tokens + _C.BLOCK_N) > _C.MAX_THREADS:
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


def strides_of(tensor: torch.Tensor) -> list[int]:
    """With 0 for a dimension of one element, whose stride torch leaves arbitrary."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride if size > 1 else 0 for size, stride in pairs]
