"""Dense attention of new queries on contiguous keys, under a causal mask aligned bottom-right."""

import contextlib
import functools
import warnings
from collections.abc import Callable

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from sparge_rocm._core.torch_internals import cudnn_attention
from sparge_rocm.cli._timing import alternate

Method = Callable[[], torch.Tensor]


def fastest(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[str, Method]:
    """The name and the function of the form that a trial on these [B, H, S, D] tensors finds."""
    group = q.shape[1] // k.shape[1]
    repeated = (q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1))
    forms = {
        ("sdpa", "repeated"): functools.partial(_sdpa, *repeated),
        ("sdpa", "grouped"): functools.partial(_sdpa, q, k, v),
    }
    if q.is_cuda and not torch.version.hip and cudnn_attention is not None:
        forms["cudnn", "grouped"] = functools.partial(_cudnn, q, k, v, folds=False)
        forms["cudnn", "folded"] = functools.partial(_cudnn, q, k, v, folds=True)
    trials = {}
    for name, form in forms.items():
        with contextlib.suppress(RuntimeError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a kernel that cannot run says why at length
            form()
            trials[name] = form
    times = alternate(trials, q.device, rounds=1)
    name = min(times, key=times.__getitem__)
    return name[0], forms[name]


def _sdpa(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    mask = causal_lower_right(q.shape[2], k.shape[2])
    return scaled_dot_product_attention(q, k, v, mask, enable_gqa=q.shape[1] != k.shape[1])


def _cudnn(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, folds: bool) -> torch.Tensor:
    """PyTorch gives cuDNN no such mask, so the old keys and the new take a call each.

    With `folds`, the heads that share the old keys attend to them as one longer sequence.
    """
    attend = functools.partial(cudnn_attention, attn_bias=None, compute_log_sumexp=True)
    rows, old = q.shape[:3], k.shape[2] - q.shape[2]
    unmasked = q.view(*k.shape[:2], -1, q.shape[3]) if folds else q
    if q.shape[2] == 1:
        return attend(unmasked, k, v)[0].reshape(*rows, -1)
    out, lse, *_ = attend(q, k[:, :, old:], v[:, :, old:], is_causal=True)
    if old == 0:
        return out
    before, lse_before, *_ = attend(unmasked, k[:, :, :old], v[:, :, :old])
    # The new keys' share, which is the smaller, and so loses little by rounding.
    share = torch.sigmoid(lse.reshape(*rows, 1) - lse_before.reshape(*rows, 1))
    return before.reshape(out.shape).lerp_(out, share.to(out.dtype))
