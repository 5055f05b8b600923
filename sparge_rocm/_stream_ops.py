"""The differentiable `torch.library` op over streams of keys."""

import importlib
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from sparge_rocm import _checks
from sparge_rocm._call import count_blocks
from sparge_rocm._ops import (
    is_unobserved,
    library,
    lse_dtype,
    no_second_derivative,
    on_device,
    readable,
    refuse_tangents,
)
from sparge_rocm._streams import StreamCall, Streams, Tile
from sparge_rocm.backends._choose import choose_among, choose_among_backward

_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? q_extra, Tensor? k_extra, Tensor starts, Tensor? spans, "
    "Tensor? cuts, Tensor? records, SymInt queries, int run, SymInt? covered, SymInt? diagonal, "
    "float scale, float softcap, int[] tile, bool deterministic, str backend"
)
_OPERANDS, _TENSORS = 5, 9  # leading arguments
_DEFAULT_TILE = Tile()
_MAX_KINDS = 256

_repeats: dict[Hashable, Callable[..., None]] = {}
"""For each kind of call that has run on a GPU, what launches it again with other tensors."""

library.define(f"attend_streams({_ARGUMENTS}) -> (Tensor, Tensor)")
library.define(
    "attend_streams_backward(Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, "
    f"{_ARGUMENTS}) -> Tensor[]"
)


def attend_streams(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    streams: Streams,
    *,
    extra: tuple[torch.Tensor, torch.Tensor] | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    tile: Tile = _DEFAULT_TILE,
    deterministic: bool = False,
    backend: str = "auto",
) -> tuple[torch.Tensor, torch.Tensor]:
    """The contiguous output, and lse in at least fp32. Both are differentiable.

    Operands are all [T, H, D] or all [B, H, S, D]. `extra` holds further channels of q and of k,
    where k's may have one head. Only `scale` is validated here; by default it counts them too.
    """
    if extra is None:
        (scale, q), q_extra, k_extra = _checks.positive_scale(scale, q), None, None
    else:
        (scale, q, q_extra), k_extra = _checks.positive_scale(scale, q, extra[0]), extra[1]
    refuse_tangents(q, k, v, q_extra, k_extra)
    op: Any = torch.ops.sparge_rocm.attend_streams.default
    if is_unobserved(q, k, v, q_extra, k_extra, streams[0]):
        op = _forward
    out, lse = op(q, k, v, q_extra, k_extra, *streams, scale, softcap, tile, deterministic, backend)
    return out, lse


def _heads_first(x: torch.Tensor, packed: bool) -> torch.Tensor:
    """A new object in any case: a recording tells its tensors apart by identity."""
    return x.transpose(0, 1)[None] if packed else x.detach()


def _call(arguments: Sequence[Any]) -> StreamCall:
    packed = arguments[0].dim() == 3
    q, k, v = (_heads_first(readable(x), packed) for x in arguments[:3])
    q_extra = k_extra = None
    if arguments[3] is not None and arguments[3].shape[-1]:
        q_extra, k_extra = (_heads_first(readable(x), packed) for x in arguments[3:_OPERANDS])
        k_extra = k_extra.expand(*k.shape[:3], -1)
    *fields, scale, softcap, tile, _, _ = arguments[_OPERANDS:]
    streams, seq_q = Streams(*fields), q.shape[2]
    groups = count_blocks(seq_q, streams.queries) if streams.spans is None else len(streams.spans)
    shape = (len(k), groups, k.shape[1], -1)
    streams = streams._replace(
        starts=readable(streams.starts).expand(shape),
        cuts=None if streams.cuts is None else readable(streams.cuts).expand(shape),
        covered=seq_q if streams.covered is None else min(streams.covered, seq_q),
    )
    return StreamCall(q, k, v, q_extra, k_extra, streams, scale, softcap, Tile(*tile))


def _is_empty(call: StreamCall) -> bool:
    return not (call.q.numel() and call.k.numel() and call.streams.starts.numel())


def kernels(
    named: str, module: str, q: torch.Tensor, *problem: object, backward: bool = False
) -> Any:
    """This module of the back end that serves a call. Triton's has a `refusal(*problem)`."""

    def load(name: str) -> Any:
        return importlib.import_module(f"sparge_rocm.backends.{name}.{module}")

    def refusal(name: str) -> str | None:
        if name == "ck":
            return "it has kernels for whole blocks only; use 'triton' or 'auto'"
        return None if name == "torch" else load(name).refusal(*problem)

    choose = choose_among_backward if backward else choose_among
    return load(choose(named, q.device, refusal))


def _outputs(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    rows = q.shape[:-1]  # as separate numbers, these are parsed fastest
    return q.new_empty(*rows, v.shape[-1]), q.new_empty(*rows, dtype=lse_dtype(q))


def _kind(arguments: Sequence[Any]) -> Hashable:
    """Equal for calls that differ only in addresses of the same alignment."""
    q, k, v = arguments[:3]
    tensors = [
        None if x is None else (x.shape, x.stride(), x.dtype, x.data_ptr() % 16)
        for x in arguments[:_TENSORS]
    ]
    *numbers, tile, _, backend = arguments[_TENSORS:]
    return q.get_device(), k.data_ptr() == v.data_ptr(), *tensors, *numbers, *tile, backend


def _forward(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    outputs, given = _outputs(*arguments), arguments[:_TENSORS]
    kind = _kind(arguments) if given[0].is_cuda else None
    if repeat := _repeats.get(kind):
        repeat(*given, *outputs)
        return outputs
    call = _call(arguments)
    out, lse = (_heads_first(x, given[0].dim() == 3) for x in outputs)
    covered = 0 if _is_empty(call) else call.streams.covered
    if covered != out.shape[2]:
        out[:, :, covered:], lse[:, :, covered:] = 0, -math.inf
    if covered:
        with on_device(out.device):
            repeat = kernels(arguments[-1], "_gather", call.q, call).forward(call, out, lse)
    if repeat and covered == out.shape[2] and all(x is None or x.stride(-1) == 1 for x in given):
        if len(_repeats) >= _MAX_KINDS:
            _repeats.clear()
        _repeats[kind] = repeat
    return outputs


def _gradients(*arguments: Any) -> list[torch.Tensor]:
    return [x.new_empty(x.shape) for x in arguments[4 : 4 + _OPERANDS] if x is not None]


def _backward(*arguments: Any) -> list[torch.Tensor]:
    gradients, call = _gradients(*arguments), _call(arguments[4:])
    if _is_empty(call) or not call.streams.covered:
        return [x.zero_() for x in gradients]
    packed = gradients[0].dim() == 3
    d_out, d_lse, out, lse = (
        None if x is None else _heads_first(readable(x), packed) for x in arguments[:4]
    )
    targets = [_heads_first(x, packed) for x in gradients[: 3 if call.q_extra is None else 5]]
    if call.streams.covered != call.q.shape[2]:
        for d_q in targets[::3]:
            d_q[:, :, call.streams.covered :] = 0
    deterministic = arguments[-2] or torch.are_deterministic_algorithms_enabled()
    with on_device(call.q.device):
        backend = kernels(arguments[-1], "_gather", call.q, call, backward=True)
        backend.backward(call, out, lse, d_out, d_lse, targets, deterministic)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.settings = inputs[_TENSORS:]
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, d_out: torch.Tensor | None, d_lse: torch.Tensor | None
) -> tuple[torch.Tensor | None, ...]:
    saved = ctx.saved_tensors
    gradients = torch.ops.sparge_rocm.attend_streams_backward.default(
        torch.zeros_like(saved[0]) if d_out is None else d_out, d_lse, *saved, *ctx.settings
    )
    return *gradients, *[None] * (_TENSORS + len(ctx.settings) - len(gradients))


library.impl("attend_streams", _forward, "CompositeExplicitAutograd")
library.impl("attend_streams_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("sparge_rocm::attend_streams", _outputs, lib=library)
torch.library.register_fake("sparge_rocm::attend_streams_backward", _gradients, lib=library)
torch.library.register_autograd(
    "sparge_rocm::attend_streams", _differentiate, setup_context=_save, lib=library
)
torch.library.register_autograd(
    "sparge_rocm::attend_streams_backward", no_second_derivative, lib=library
)
