"""Join the results of attention over disjoint sets of keys."""

import math
from collections.abc import Sequence

import torch

from sparge_rocm._core import checks

Parts = Sequence[torch.Tensor] | torch.Tensor


def merge_attn(
    outs: Parts, lses: Parts, *, layout: str = "bhsd"
) -> tuple[torch.Tensor, torch.Tensor]:
    """The (out, lse) of one call over all keys, from those of calls over parts of them.

    It is differentiable. A row whose lse is infinite saw no key in that part, and its output there
    is never read: kernels mark such rows with -inf, as ours do, or with +inf, and some leave
    the output unwritten. An lse of NaN, which ours give for a score that is not finite, makes the
    merged row NaN. A sink of +inf gives an lse of +inf too, so such a part counts as empty.

    Args:
        outs: The parts' outputs, in a sequence or stacked: each in `layout`, or packed [T, H, D].
        lses: Their natural log-sum-exps: each [B, H, S] in either layout, or [T, H] if packed.
        layout: "bhsd" or "bshd". Packed input ignores it.
    """
    checks.choice("layout", layout, ("bhsd", "bshd"))
    outs, lses = _parts("outs", outs), _parts("lses", lses)
    bshd = layout == "bshd" and outs[0].dim() == 4
    _check_together(outs, lses, bshd)
    out, lse = merge(outs, lses, bshd)
    return out.to(outs[0].dtype).contiguous(), lse


def merge(
    outs: Sequence[torch.Tensor], lses: Sequence[torch.Tensor], bshd: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Unchecked, and not rounded back to the outputs' dtype."""
    scores = torch.stack(list(lses))
    live = ~scores.isinf()
    weights, lse = softmax_and_lse(scores.where(live, -math.inf))
    if bshd:
        weights, live = weights.mT, live.mT
    out = outs[0].where(live[0, ..., None], 0) * weights[0, ..., None]
    for index in range(1, len(outs)):
        out = out.addcmul(outs[index].where(live[index, ..., None], 0), weights[index, ..., None])
    return out, lse


def softmax_and_lse(scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The softmax and the log-sum-exp along dimension 0. Where all is -inf: zeros and -inf."""
    seen = (scores != -math.inf).any(0)
    scores = scores.where(seen, 0)  # or the gradient there would be 0 * NaN
    top = scores.detach().amax(0)  # the gradient of a huge log-sum-exp would lose the sum
    lse = top + (scores - top).logsumexp(0)
    return scores.softmax(0) * seen, lse.where(seen, -math.inf)


def _parts(name: str, parts: Parts) -> list[torch.Tensor]:
    stacked = isinstance(parts, torch.Tensor) and parts.dim() > 0
    if not (stacked or isinstance(parts, list | tuple)):
        raise TypeError(f"{name} is a {type(parts).__name__}; pass a list of tensors, one per part")
    result = list(parts)
    if not result:
        raise ValueError(f"{name} is empty; pass at least one part")
    first = result[0]
    for index, x in enumerate(result):
        checks.tensor(f"{name}[{index}]", x)
        if x.dtype != first.dtype:
            raise TypeError(
                f"{name}[{index}] has dtype {x.dtype} but {name}[0] has {first.dtype}; "
                "they must match"
            )
        if x.shape != first.shape or x.device != first.device:
            raise ValueError(
                f"{name}[{index}] is {tuple(x.shape)} on {x.device} but {name}[0] is "
                f"{tuple(first.shape)} on {first.device}; they must match"
            )
    return result


def _check_together(outs: list[torch.Tensor], lses: list[torch.Tensor], bshd: bool) -> None:
    if len(outs) != len(lses):
        raise ValueError(f"outs has {len(outs)} parts but lses has {len(lses)}; they must match")
    out, lse = outs[0], lses[0]
    if not out.is_floating_point():
        raise TypeError(f"outs has dtype {out.dtype}; use float16, bfloat16, float32 or float64")
    if lse.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"lses has dtype {lse.dtype}; use the float32 that return_lse=True gives")
    if out.dim() not in (3, 4):
        raise ValueError(
            f"outs[0] has shape {tuple(out.shape)}; it must have 4 dimensions, or be [T, H, D]"
        )
    rows = (out.transpose(1, 2) if bshd else out).shape[:-1]
    if lse.shape != rows or lse.device != out.device:
        form = f"[B, H, S] under layout={'bshd' if bshd else 'bhsd'!r}"
        raise ValueError(
            f"lses[0] is {tuple(lse.shape)} on {lse.device}; outs[0] needs it to be "
            f"{tuple(rows)} on {out.device}, which is {form if out.dim() == 4 else '[T, H]'}"
        )
