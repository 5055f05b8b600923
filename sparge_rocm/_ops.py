"""The `torch.library` ops. Back ends run inside them, out of `torch.compile`'s sight."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from sparge_rocm import _blocks, _checks
from sparge_rocm._call import EXACT, Backward, Call, Options
from sparge_rocm._tiles import Lists
from sparge_rocm.backends._base import Backend
from sparge_rocm.backends._choose import choose, choose_backward
from sparge_rocm.backends._workspace import ALIGNMENT

if torch.__version__ < "2.11":  # not a requirement in the metadata: pip would replace a ROCm build
    raise ImportError(f"sparge_rocm needs torch 2.11 or later, and found {torch.__version__}")

_SCHEMA_TYPES: dict[object, str] = {list[float]: "float[]", list[int]: "int[]"}
OPTIONS_SCHEMA = ", ".join(
    f"{_SCHEMA_TYPES.get(kind, kind.__name__)} {name}"
    for name, kind in Options.__annotations__.items()
)
_LISTS = ", ".join(f"Tensor? {side}_{x}" for side in ("row", "column") for x in Lists._fields)
_ATTN = (
    "Tensor q, Tensor k, Tensor v, Tensor? key_mask, Tensor? keep, "
    f"{_LISTS}, bool bshd, {OPTIONS_SCHEMA}"
)
_KEEP, _ROWS, _COLUMNS, _BSHD = 4, 5, 9, 13  # positions in _ATTN
NO_LISTS = (None,) * len(Lists._fields)

library = torch.library.Library("sparge_rocm", "DEF")
library.define(
    f"predict(Tensor q, Tensor k, Tensor? key_mask, {OPTIONS_SCHEMA}) -> (Tensor, Tensor)"
)
library.define(f"attn({_ATTN}) -> (Tensor, Tensor)")
library.define(f"attn_with_workspace(Tensor(a!) workspace, {_ATTN}) -> (Tensor, Tensor)")
library.define(
    f"attn_backward(Tensor out, Tensor lse, Tensor d_out, Tensor d_lse, {_ATTN}) "
    "-> (Tensor, Tensor, Tensor)"
)


def attend_lists(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    rows: Lists,
    columns: Lists,
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    deterministic: bool = False,
    backend: str = "auto",
    block: tuple[int, int] = (128, 128),
    bshd: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Differentiable (out, lse) of [B, H, S, D] views. Only `scale` is validated.

    With `bshd`, out is [B, S, H, D].
    """
    factor, q = _checks.positive_scale(scale, q)
    options = EXACT._replace(
        backend=backend,
        scale=factor,
        block_m=block[0],
        block_n=block[1],
        softcap=softcap,
        deterministic=deterministic,
    )
    return attend((q, k, v, None, None, *rows, *columns, bshd, *options))


def attend(
    arguments: Sequence[Any], workspace: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The `attn` op. Autograd cannot record one that writes to a workspace."""
    refuse_tangents(*arguments[:3])
    if is_unobserved(*arguments[: _ROWS + 1], workspace):
        return _attn(workspace, *arguments)
    if workspace is None:
        return torch.ops.sparge_rocm.attn.default(*arguments)
    return torch.ops.sparge_rocm.attn_with_workspace.default(workspace, *arguments)


def refuse_tangents(*tensors: torch.Tensor | None) -> None:
    """An op would drop them without a word."""
    if forward_ad._current_level >= 0 and any(
        x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors
    ):
        raise NotImplementedError(
            "an input has a forward-mode tangent, but sparse attention has a backward pass only"
        )


def is_unobserved(*tensors: Any) -> bool:
    """Whether the dispatcher would only pass a GPU call on, taking as long as a short kernel."""
    if torch.compiler.is_compiling() or not tensors[0].is_cuda:
        return False
    records = torch.is_grad_enabled()
    for x in tensors:
        if x is not None and (type(x) is not torch.Tensor or (records and x.requires_grad)):
            return False
    return not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch._C._autograd._profiler_enabled()
    )


def readable(x: torch.Tensor) -> torch.Tensor:
    """Kernels need the last dimension contiguous. Only a tensor that lacks this is copied."""
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def packed(call: Call) -> Call:
    """The call with every tensor `readable`."""
    if all(x is None or x.stride(-1) == 1 for x in (call.q, call.k, call.v, call.key_mask)):
        return call
    v, key_mask = (None if x is None else readable(x) for x in (call.v, call.key_mask))
    return dataclasses.replace(call, q=readable(call.q), k=readable(call.k), v=v, key_mask=key_mask)


def on_device(device: torch.device) -> AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def workspace_bytes(backend: Backend, call: Call) -> int:
    """Includes the slack that lets a workspace start at any address."""
    return backend.workspace_bytes(call) + ALIGNMENT


def _workspace(backend: Backend, call: Call, given: torch.Tensor | None) -> torch.Tensor:
    needed = workspace_bytes(backend, call)
    if given is None:
        given = torch.empty(needed, dtype=torch.uint8, device=call.q.device)
    elif given.numel() < needed:
        raise ValueError(
            f"workspace has {given.numel()} bytes but this call needs {needed}; "
            "size it with sparge_rocm.workspace_size"
        )
    slack = -given.data_ptr() % ALIGNMENT
    return given[slack:] if slack else given


def _predict_outputs(
    q: torch.Tensor, k: torch.Tensor, key_mask: torch.Tensor | None, *options: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    shape = Call(q, k, None, key_mask, None, Options(*options)).map_shape
    return q.new_zeros(shape, dtype=torch.bool), q.new_zeros((), dtype=torch.int64)


def _predict(
    q: torch.Tensor, k: torch.Tensor, key_mask: torch.Tensor | None, *options: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """The kept blocks, and the number of visible ones."""
    call = packed(Call(q, k, None, key_mask, None, Options(*options)))
    if call.is_empty:
        return _predict_outputs(q, k, key_mask, *options)
    with on_device(q.device):
        _, backend = choose(call)
        keep = backend.predict(call, _workspace(backend, call, None))
    return keep, _blocks.count_visible(call)


def _empty_tokens(x: torch.Tensor, channels: int, bshd: bool) -> torch.Tensor:
    batch, heads, tokens, _ = x.shape
    return x.new_empty(
        (batch, tokens, heads, channels) if bshd else (batch, heads, tokens, channels)
    )


def lse_dtype(q: torch.Tensor) -> torch.dtype:
    """Public functions round lse to fp32, but merging float64 results needs all of it."""
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def _attn_outputs(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    q, _, v = arguments[:3]
    lse = q.new_empty(q.shape[:3], dtype=lse_dtype(q))
    return _empty_tokens(q, v.shape[3], arguments[_BSHD]), lse


def _call_of(arguments: Sequence[Any], backward: bool = False) -> Call:
    """Inputs are [B, H, S, D] views. Rows beside `keep` are there for the backward pass."""
    q, k, v, key_mask, keep = arguments[:_ROWS]
    keep = None if backward else keep
    listed = keep is None and arguments[_ROWS] is not None
    rows = Lists(*arguments[_ROWS:_COLUMNS]) if listed else None
    options = Options(*arguments[_BSHD + 1 :])
    return packed(Call(q, k, v, key_mask, keep, options, arguments[_BSHD], rows))


def _attn(workspace: torch.Tensor | None, *arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    call = _call_of(arguments)
    out, lse = _attn_outputs(*arguments)
    if call.is_empty:
        return out.zero_(), lse.fill_(-math.inf)
    with on_device(out.device):
        _, backend = choose(call)
        heads_first = out.transpose(1, 2) if call.bshd else out
        backend.attend(call, _workspace(backend, call, workspace), heads_first, lse)
    return out, lse


def _gradients(*arguments: Any) -> tuple[torch.Tensor, ...]:
    """[B, H, S, D] views, laid out in memory as the output is."""
    arguments = arguments[4:]
    gradients = (_empty_tokens(x, x.shape[3], arguments[_BSHD]) for x in arguments[:3])
    return tuple(x.transpose(1, 2) if arguments[_BSHD] else x for x in gradients)


def _attn_backward(
    out: torch.Tensor, lse: torch.Tensor, d_out: torch.Tensor, d_lse: torch.Tensor, *arguments: Any
) -> tuple[torch.Tensor, ...]:
    call = _call_of(arguments, backward=True)
    gradients = _gradients(out, lse, d_out, d_lse, *arguments)
    if call.is_empty:
        return tuple(x.zero_() for x in gradients)
    out, d_out = (readable(x).transpose(1, 2) if call.bshd else readable(x) for x in (out, d_out))
    columns = Lists(*arguments[_COLUMNS:_BSHD])
    problem = Backward(call, columns, out, lse.contiguous(), d_out, d_lse.contiguous(), *gradients)
    with on_device(out.device):
        choose_backward(call).backward(problem)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    ctx.settings = inputs[_BSHD:]
    if inputs[_COLUMNS] is not None:
        ctx.save_for_backward(*output, *inputs[:_KEEP], None, *inputs[_ROWS:_BSHD])


def _differentiate(ctx: Any, d_out: torch.Tensor, d_lse: torch.Tensor) -> tuple[Any, ...]:
    require_exact(Options(*ctx.settings[1:]))
    out, lse, *tensors = ctx.saved_tensors
    op: Any = torch.ops.sparge_rocm.attn_backward.default
    if is_unobserved(out, d_out, d_lse):
        op = _attn_backward
    gradients = op(out, lse, d_out, d_lse, *tensors, *ctx.settings)
    return *gradients, *[None] * (len(tensors) + len(ctx.settings) - len(gradients))


def require_exact(options: Options) -> None:
    if found := options.approximations:
        raise NotImplementedError(
            f"sparge_rocm.attn has no backward pass with {' and '.join(found)}, where it "
            f"approximates. Train with SpargeConfig({', '.join(found.values())})"
            f"{' or with pattern=' if options.fill and len(found) == 1 else ''}, "
            "or detach q, k and v, or use scaled_dot_product_attention."
        )


def no_second_derivative(*_: object) -> NoReturn:
    raise NotImplementedError("sparge_rocm's attention has no second derivative")


for _name, _run, _fake in (
    ("predict", _predict, _predict_outputs),
    ("attn", lambda *arguments: _attn(None, *arguments), _attn_outputs),
    ("attn_with_workspace", _attn, lambda _, *arguments: _attn_outputs(*arguments)),
    ("attn_backward", _attn_backward, _gradients),
):
    library.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sparge_rocm::{_name}", _fake, lib=library)
torch.library.register_autograd(
    "sparge_rocm::attn", _differentiate, setup_context=_save, lib=library
)
torch.library.register_autograd("sparge_rocm::attn_backward", no_second_derivative, lib=library)
