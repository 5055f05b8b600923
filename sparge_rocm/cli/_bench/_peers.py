"""The kernels that ours are timed against, on [B, H, S, D] tensors."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

from sparge_rocm import BlockPattern
from sparge_rocm._core.util import relative_l1
from sparge_rocm.cli._bench._cases import Inputs
from sparge_rocm.cli._bench._contest import PASSES, Attend, Entrant, passes_of
from sparge_rocm.cli._timing import alternate

Method = Callable[[], torch.Tensor]

_SDPA_KERNELS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,  # tried only if no other runs
}
_TRIAL_TOKENS = 32768
_CHECKED_ROWS = 64


def best_sdpa(inputs: Inputs) -> tuple[str, Method]:
    name, attend, operands = _fastest_sdpa(inputs[:3], inputs.causal, inputs.scale, "forward")
    return name, functools.partial(attend, *operands)


def dense_entrant(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, causal: bool, passes: str
) -> Entrant:
    """SDPA's fastest kernel for these passes over [B, H, S, D] tensors."""
    name, attend, operands = _fastest_sdpa((q, k, v), causal, None, passes)
    last = [x[-1:, -1:].double() for x in (q[:, :, -_CHECKED_ROWS:], k, v)]
    mask = torch.ones(last[0].shape[2], k.shape[2], dtype=torch.bool, device=q.device)
    mask = mask.tril(q.shape[2] - len(mask)) if causal else mask
    exact = torch.nn.functional.scaled_dot_product_attention(last[0], last[1], last[2], mask)
    error = relative_l1(attend(*operands)[-1:, -1:, -_CHECKED_ROWS:], exact)
    run = passes_of(attend, operands, torch.randn_like(q), passes)
    return Entrant(f"dense {name}", run, dense_operations(q, k, causal) * PASSES[passes], error)


def dense_operations(q: torch.Tensor, k: torch.Tensor, causal: bool) -> float:
    batch, heads, seq_q, head_dim = q.shape
    seq_k = k.shape[2]
    side = min(seq_q, seq_k)
    cells = side * (side + 1) / 2 + (seq_q - side) * seq_k if causal else seq_q * seq_k
    return 4 * batch * heads * cells * head_dim


def _fastest_sdpa(
    operands: Sequence[torch.Tensor], causal: bool, scale: float | None, passes: str
) -> tuple[str, Attend, Sequence[torch.Tensor]]:
    """A kernel's name, function and operands, from a trial on at most the first 32768 tokens."""
    q, k, v = operands
    group = q.shape[1] // k.shape[1]
    forms = [operands]
    if group > 1:  # not every kernel takes grouped heads, so they are also repeated beforehand
        forms.append((q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)))

    def on(kernel: SDPBackend, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(kernel):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
            )

    trials: dict[tuple[str, int], Callable[[], object]] = {}
    for name, kernel in _SDPA_KERNELS.items():
        for form in range(len(forms)) if name != "math" or not trials else ():
            sample = [x[:, :, :_TRIAL_TOKENS] for x in forms[form]]
            with contextlib.suppress(RuntimeError), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # a kernel that cannot run says why at length
                trial = passes_of(functools.partial(on, kernel), sample, sample[0], passes)
                trial()
                trials[name, form] = trial
    times = alternate(trials, q.device, rounds=1)
    name, form = min(times, key=times.__getitem__)
    return name, functools.partial(on, _SDPA_KERNELS[name]), forms[form]


def flex(inputs: Inputs, pattern: BlockPattern) -> Method:
    """FlexAttention over the same blocks. Its time includes no prediction."""
    options = {"block_mask": pattern.to_flex(), "scale": inputs.scale, "enable_gqa": True}
    return functools.partial(compiled_flex(), *inputs[:3], **options)


@functools.cache
def compiled_flex() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=False)
