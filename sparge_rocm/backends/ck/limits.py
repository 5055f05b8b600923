"""What every CK kernel asks of its device and its tensors. Each check yields its reasons."""

from collections.abc import Iterator

import torch

from sparge_rocm import _C
from sparge_rocm._core.problem import strides_of
from sparge_rocm.backends.ck import hip
from sparge_rocm.backends.ck.device import device_of
from sparge_rocm.codegen._compiler import ARCHITECTURES
from sparge_rocm.codegen._prediction import HEAD_DIMS, WIDE_HEAD_DIM, value_dim

DTYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
CACHE_NAMES = {torch.float8_e4m3fn: "fn", torch.float8_e4m3fnuz: "fnuz"}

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


def of_head_sizes(q: torch.Tensor, v: torch.Tensor | None, wide: bool = False) -> Iterator[str]:
    """For the kernels over blocks. `wide` ones also take DeepSeek's 192 channels, with 128 in V."""
    size = q.shape[-1]
    if size not in HEAD_DIMS and not (wide and size == WIDE_HEAD_DIM):
        more = f", or {WIDE_HEAD_DIM} with {value_dim(WIDE_HEAD_DIM)} in v" if wide else ""
        yield f"q has head size {size}; use {' or '.join(map(str, HEAD_DIMS))}{more}"
    elif v is not None and v.shape[-1] != value_dim(size):
        yield f"v has head size {v.shape[-1]}; with q's {size}, it must be {value_dim(size)}"


def of_scale(scale: float) -> Iterator[str]:
    if not _MIN_SCALE <= scale <= _MAX_SCALE:
        yield f"scale={scale}; use a magnitude from {_MIN_SCALE} to {_MAX_SCALE}"


def of_layout(name: str, tensor: torch.Tensor, threads: int = 0) -> Iterator[str]:
    """Of a [B, H, S, D] tensor, whose shape asks for a grid of at most so many threads."""
    yield from of_tokens(name, tensor.shape[2])
    if threads > _C.MAX_THREADS:
        yield f"{name} has shape {tuple(tensor.shape)}, too large for one grid; split the batch"
    yield from of_strides(name, tensor, token_dim=2)


def of_tokens(name: str, tokens: int) -> Iterator[str]:
    if tokens > _MAX_TOKENS:
        yield f"{name} has {tokens} tokens; use at most {_MAX_TOKENS}"


def of_strides(name: str, tensor: torch.Tensor, token_dim: int) -> Iterator[str]:
    strides = strides_of(tensor)
    remedy = f"pass {name}.clone(memory_format=torch.contiguous_format)"
    if (token := strides[token_dim]) > _C.MAX_TOKEN_STRIDE:
        yield f"{name} has a token stride of {token}, above {_C.MAX_TOKEN_STRIDE}; {remedy}"
    offsets = (tensor.data_ptr(), *(stride * tensor.itemsize for stride in strides[:-1]))
    if any(offset % _TOKEN_ALIGNMENT for offset in offsets):
        yield (
            f"{name} has an odd stride or storage offset, but its tokens must start on multiples "
            f"of {_TOKEN_ALIGNMENT} bytes; {remedy}"
        )
