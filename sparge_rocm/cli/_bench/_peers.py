"""The kernels that ours are timed against. Each returns [B, H, S, D]."""

import contextlib
import functools
import warnings
from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

from sparge_rocm import BlockPattern
from sparge_rocm.cli._bench._cases import Inputs
from sparge_rocm.cli._timing import alternate

Method = Callable[[], torch.Tensor]

_SDPA_KERNELS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_TRIAL_TOKENS = 32768


def best_sdpa(inputs: Inputs) -> tuple[str, Method]:
    """SDPA on its fastest kernel, found by a trial on at most the first 32768 tokens."""
    group = inputs.q.shape[1] // inputs.k.shape[1]
    # Not every kernel takes grouped heads, so they are repeated ahead of the timing.
    keys, values = (x.repeat_interleave(group, 1) if group > 1 else x for x in inputs[1:3])
    whole = (inputs.q, keys, values)
    sample = [x[:, :, :_TRIAL_TOKENS] for x in whole]
    sdpa: Callable[..., torch.Tensor] = functools.partial(
        torch.nn.functional.scaled_dot_product_attention,
        is_causal=inputs.causal,
        scale=inputs.scale,
    )

    def on(kernel: SDPBackend, *tensors: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(kernel):
            return sdpa(*tensors)

    trials = {"default": functools.partial(sdpa, *sample)}
    for name, kernel in _SDPA_KERNELS.items() if inputs.q.is_cuda else ():
        with contextlib.suppress(RuntimeError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a kernel that cannot run says why at length
            on(kernel, *sample)
            trials[name] = functools.partial(on, kernel, *sample)
    times = alternate(trials, inputs.q.device, rounds=1)
    fastest = min(times, key=times.__getitem__)
    if fastest != "default":
        return fastest, functools.partial(on, _SDPA_KERNELS[fastest], *whole)
    chosen = SDPBackend(torch._fused_sdp_choice(*whole, is_causal=inputs.causal))
    names = {kernel: name for name, kernel in _SDPA_KERNELS.items()}
    return names.get(chosen, "math"), functools.partial(sdpa, *whole)


def aiter_dense(inputs: Inputs) -> Method | None:
    """AMD's dense attention, if it is installed. Its causal mask is aligned bottom-right."""
    if not (torch.version.hip and inputs.q.is_cuda and inputs.q.shape[2] == inputs.k.shape[2]):
        return None
    try:
        from aiter import flash_attn_func
    except ImportError:
        return None
    q, k, v = (x.transpose(1, 2).contiguous() for x in inputs[:3])
    options = {"causal": inputs.causal, "softmax_scale": inputs.scale}
    return lambda: flash_attn_func(q, k, v, **options).transpose(1, 2)


def flex(inputs: Inputs, pattern: BlockPattern) -> Method:
    """FlexAttention over the same blocks. Its time includes no prediction."""
    options = {"block_mask": pattern.to_flex(), "scale": inputs.scale, "enable_gqa": True}
    return functools.partial(_compiled_flex(), *inputs[:3], **options)


@functools.cache
def _compiled_flex() -> Callable[..., torch.Tensor]:
    return torch.compile(flex_attention, dynamic=False)
