"""Calls that bring ranges rather than a plan.

Planning reads the ranges' values, which `torch.compile` cannot trace, so there it hides in an op.
An op can save only tensors: its backward pass plans again, and repeats the forward pass.
"""

from typing import Any

import torch

from sparge_rocm import _ops
from sparge_rocm._ranges._plan import RangePlan

_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor q_ranges, Tensor k_ranges, Tensor mask_types, "
    "float scale, float softcap, bool deterministic, str backend"
)
_TENSORS = 6  # leading arguments
_WAITS = (torch.Tag.cudagraph_unsafe,)

_ops.library.define(f"attend_ranges({_ARGUMENTS}) -> (Tensor, Tensor)", tags=_WAITS)
_ops.library.define(
    f"attend_ranges_backward(Tensor d_out, Tensor d_lse, {_ARGUMENTS}) -> Tensor[]", tags=_WAITS
)


def attend(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """(out, lse) for the op's arguments."""
    if torch.compiler.is_compiling():
        return torch.ops.sparge_rocm.attend_ranges.default(*arguments)
    return _forward(*arguments)


def _forward(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    q, k, v, q_ranges, k_ranges, mask_types = arguments[:_TENSORS]
    if q.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "q_ranges and k_ranges cannot be planned under graph capture. Pass plan=RangePlan(...) "
            "instead, and make the same call once as a warmup before capturing."
        )
    plan = RangePlan.__new__(RangePlan)
    plan._build(q_ranges, k_ranges, mask_types, tokens=(len(q), len(k)))
    out, lse = plan._attend(q, k, v, *arguments[_TENSORS:])
    return out, lse.contiguous()


def _backward(d_out: torch.Tensor, d_lse: torch.Tensor, *arguments: Any) -> list[torch.Tensor]:
    with torch.inference_mode(False):  # unlike enable_grad, this brings autograd back inside an op
        inputs = [x.detach().requires_grad_() for x in arguments[:3]]
        gradients = torch.autograd.grad(_forward(*inputs, *arguments[3:]), inputs, (d_out, d_lse))
    return [x.contiguous() for x in gradients]


def _outputs(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    lse = q.new_empty(q.shape[:2], dtype=_ops.lse_dtype(q))
    return q.new_empty(*lse.shape, v.shape[2]), lse


def _gradients(*arguments: Any) -> list[torch.Tensor]:
    return [x.new_empty(x.shape) for x in arguments[2:5]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.save_for_backward(*inputs[:_TENSORS])
    ctx.settings = inputs[_TENSORS:]


def _differentiate(ctx: Any, d_out: torch.Tensor, d_lse: torch.Tensor) -> tuple[Any, ...]:
    arguments = (*ctx.saved_tensors, *ctx.settings)
    gradients = torch.ops.sparge_rocm.attend_ranges_backward.default(d_out, d_lse, *arguments)
    return *gradients, *[None] * (len(arguments) - len(gradients))


for _name, _run, _fake in (("", _forward, _outputs), ("_backward", _backward, _gradients)):
    _ops.library.impl(f"attend_ranges{_name}", _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sparge_rocm::attend_ranges{_name}", _fake, lib=_ops.library)
torch.library.register_autograd(
    "sparge_rocm::attend_ranges", _differentiate, setup_context=_save, lib=_ops.library
)
