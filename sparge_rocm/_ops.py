"""The `torch.library` ops. Back ends run inside them, out of `torch.compile`'s sight."""

import contextlib
import math
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch

from sparge_rocm import _blocks
from sparge_rocm._call import Call, Options
from sparge_rocm.backends._base import Backend
from sparge_rocm.backends._choose import choose
from sparge_rocm.backends._workspace import ALIGNMENT

if torch.__version__ < "2.11":  # not a requirement in the metadata: pip would replace a ROCm build
    raise ImportError(f"sparge_rocm needs torch 2.11 or later, and found {torch.__version__}")

_SCHEMA_TYPES: dict[object, str] = {list[float]: "float[]", list[int]: "int[]"}
_OPTIONS = ", ".join(
    f"{_SCHEMA_TYPES.get(kind, kind.__name__)} {name}"
    for name, kind in Options.__annotations__.items()
)
_ATTN = f"Tensor q, Tensor k, Tensor v, Tensor? key_mask, Tensor? keep, bool bshd, {_OPTIONS}"

_library = torch.library.Library("sparge_rocm", "DEF")
_library.define(f"predict(Tensor q, Tensor k, Tensor? key_mask, {_OPTIONS}) -> (Tensor, Tensor)")
_library.define(f"attn({_ATTN}) -> (Tensor, Tensor)")
_library.define(f"attn_with_workspace(Tensor(a!) workspace, {_ATTN}) -> (Tensor, Tensor)")


def is_empty(call: Call) -> bool:
    return call.q.numel() == 0 or call.k.numel() == 0


def packed(call: Call) -> Call:
    """The call with every last dimension contiguous. Only tensors that need it are copied."""
    if all(x is None or x.stride(-1) == 1 for x in (call.q, call.k, call.v, call.key_mask)):
        return call

    def pack(x: torch.Tensor) -> torch.Tensor:
        return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)

    v, key_mask = (None if x is None else pack(x) for x in (call.v, call.key_mask))
    return Call(pack(call.q), pack(call.k), v, key_mask, call.keep, call.options, call.bshd)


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
    if is_empty(call):
        return _predict_outputs(q, k, key_mask, *options)
    with on_device(q.device):
        _, backend = choose(call)
        keep = backend.predict(call, _workspace(backend, call, None))
    return keep, _blocks.count_visible(call)


def _attn_outputs(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    key_mask: torch.Tensor | None,
    keep: torch.Tensor | None,
    bshd: bool,
    *options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    batch, heads, tokens, _ = q.shape
    leading = (batch, tokens, heads) if bshd else (batch, heads, tokens)
    return q.new_empty(*leading, v.shape[3]), q.new_empty(q.shape[:3], dtype=torch.float32)


def _attn(
    workspace: torch.Tensor | None,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    key_mask: torch.Tensor | None,
    keep: torch.Tensor | None,
    bshd: bool,
    *options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Inputs are [B, H, S, D] views. `bshd` gives the output's layout."""
    out, lse = _attn_outputs(q, k, v, key_mask, keep, bshd)
    call = packed(Call(q, k, v, key_mask, keep, Options(*options), bshd))
    if is_empty(call):
        return out.zero_(), lse.fill_(-math.inf)
    with on_device(q.device):
        _, backend = choose(call)
        heads_first = out.transpose(1, 2) if bshd else out
        backend.attend(call, _workspace(backend, call, workspace), heads_first, lse)
    return out, lse


def _no_backward(*_: object) -> NoReturn:
    raise NotImplementedError(
        "sparge_rocm.attn has no backward pass for sparse calls. "
        "Train with torch.nn.functional.scaled_dot_product_attention, or detach q, k and v."
    )


_library.impl("predict", _predict, "CompositeExplicitAutograd")
_library.impl("attn", lambda *arguments: _attn(None, *arguments), "CompositeExplicitAutograd")
_library.impl("attn_with_workspace", _attn, "CompositeExplicitAutograd")
torch.library.register_fake("sparge_rocm::predict", _predict_outputs, lib=_library)
torch.library.register_fake("sparge_rocm::attn", _attn_outputs, lib=_library)
torch.library.register_fake(
    "sparge_rocm::attn_with_workspace",
    lambda workspace, *arguments: _attn_outputs(*arguments),
    lib=_library,
)
torch.library.register_autograd("sparge_rocm::attn", _no_backward, lib=_library)
