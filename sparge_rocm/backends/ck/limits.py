"""What every CK kernel asks of its device and its tensors. Each check yields its reasons."""

from collections.abc import Iterator

import torch

from sparge_rocm import _C
from sparge_rocm._core.problem import strides_of
from sparge_rocm.backends.ck import hip
from sparge_rocm.backends.ck.device import device_of
from sparge_rocm.codegen._compiler import ARCHITECTURES
from sparge_rocm.codegen._prediction import HEAD_DIMS

DTYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}

_MAX_TOKENS = 2**29  # kernels add a few token numbers in 32 bits
_MIN_SCALE, _MAX_SCALE = 1e-30, 1e30  # its fp32 multiples must neither vanish nor overflow
_TOKEN_ALIGNMENT = 4  # bytes: loads that go straight to LDS move dwords


def of_query(q: torch.Tensor) -> Iterator[str]:
    """Its device and its dtype, which the other operands share."""
    needs = f"CK needs an AMD GPU ({' or '.join(ARCHITECTURES)})"
    if (device := device_of(q.device)) is None:
        yield (
            f"q is on {q.device}, and {needs}: {hip.missing_device() or 'move q, k and v to it'}. "
            "Without one, use backend='auto', or CPU tensors inside sparge_rocm.emulator.emulate()"
        )
    elif device.arch not in ARCHITECTURES:
        yield f"q is on a {device.arch}, and {needs}"
    if q.dtype not in DTYPE_NAMES:
        yield f"q has dtype {q.dtype}; use torch.float16 or torch.bfloat16"


def of_head_sizes(q: torch.Tensor, v: torch.Tensor | None) -> Iterator[str]:
    """For the kernels over blocks."""
    if q.shape[3] not in HEAD_DIMS:
        yield f"q has head size {q.shape[3]}; use {' or '.join(map(str, HEAD_DIMS))}"
    if v is not None and v.shape[3] != q.shape[3]:
        yield f"v has head size {v.shape[3]}; it must equal q's, {q.shape[3]}"


def of_scale(scale: float) -> Iterator[str]:
    if not _MIN_SCALE <= scale <= _MAX_SCALE:
        yield f"scale={scale}; use a magnitude from {_MIN_SCALE} to {_MAX_SCALE}"


def of_layout(name: str, tensor: torch.Tensor, threads: int = 0) -> Iterator[str]:
    """Of a [B, H, S, D] tensor, whose shape asks for a grid of at most so many threads."""
    if (tokens := tensor.shape[2]) > _MAX_TOKENS:
        yield f"{name} has {tokens} tokens; use at most {_MAX_TOKENS}"
    if threads > _C.MAX_THREADS:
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
