"""Send `scaled_dot_product_attention` to `attn`, through a torch function mode."""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from sparge_rocm._api.merge import merge_attn
from sparge_rocm._core import causal_bias, checks
from sparge_rocm._core.config import SpargeConfig
from sparge_rocm._core.torch_internals import function_modes
from sparge_rocm._core.util import warn_once
from sparge_rocm.integrations import _recompute
from sparge_rocm.integrations._layers import Layer
from sparge_rocm.integrations._masks import Padding, is_key_padding

_SDPA = F.scaled_dot_product_attention

# A mode is off while it runs a function, so it would miss the SDPA call inside this one. The copy
# does not hand itself to the mode, which can therefore stay on.
_multi_head_attention = types.FunctionType(
    F.multi_head_attention_forward.__code__,
    {**vars(F), "has_torch_function": lambda tensors: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)


ReadMask = Callable[[torch.Tensor], Padding | None]
"""What a square or float mask pads, if that is all it does."""


class Call(NamedTuple):
    """SDPA's arguments."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attn_mask: torch.Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False


class Redirect(TorchFunctionMode):
    """Gives each SDPA call of this thread to `sdpa`."""

    def sdpa(self, call: Call) -> torch.Tensor:
        raise NotImplementedError

    def save(self) -> _recompute.Resume:
        """What makes a recomputation that starts here decide as the forward pass does."""
        return functools.partial(copy.copy, copy.copy(self))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is _SDPA:
            return self.sdpa(Call(*args, **kwargs))
        if func is F.multi_head_attention_forward and all(x is torch.Tensor for x in types):
            with self:
                return _multi_head_attention(*args, **kwargs)
        if func is torch.Tensor.unflatten and torch.compiler.is_compiling():
            return torch.unflatten(*args, **kwargs)  # under a mode, the method cannot be traced
        return func(*args, **kwargs)


class Exact(Redirect):
    """Keeps the calls within it from an enclosing redirect."""

    def sdpa(self, call: Call) -> torch.Tensor:
        return exact(call)


def save_redirects() -> list[_recompute.Resume]:
    return [x.save() for x in function_modes() if isinstance(x, Redirect)]


def exact(call: Call) -> torch.Tensor:
    """PyTorch's attention. Unlike the function, the op passes an enclosing redirect by."""
    plain = all(x is None or _is_plain(x) for x in call[:4])
    sdpa = torch.ops.aten.scaled_dot_product_attention.default if plain else _SDPA
    return sdpa(*call[:6], scale=call.scale, enable_gqa=call.enable_gqa)


def sparse(call: Call, layer: Layer, read_mask: ReadMask) -> torch.Tensor | None:
    """None leaves the call to dense attention, and has been logged."""
    q, k, v, mask = call[:4]
    if layer.config is None:
        layer.ran_dense()
        return None
    causal, align = call.is_causal, "top_left"
    is_bias = causal_bias.is_causal_bias(mask)
    if is_bias and not causal and causal_bias.fits(mask, q.shape[-2], k.shape[-2]):
        mask, causal, align = None, True, causal_bias.alignment(mask)
    if not all(x is None or _is_plain(x) for x in (q, k, v, mask)):
        return _declined(layer, "nested tensors or tensor subclasses")
    if call.dropout_p != 0:
        return _declined(layer, "dropout_p > 0")

    if mask is not None and all(x.dim() == 3 and len(x) == len(mask) > 1 for x in (mask, q, k, v)):
        # Padding may differ between batch items, and not between heads.
        headed = Call(q[:, None], k[:, None], v[:, None], mask[:, None], *call[4:])
        out = sparse(headed, layer, read_mask)
        return None if out is None else out[:, 0]

    if (shape := _batch_shape(call, mask)) is None:
        layer.ran_dense()
        return None
    batch, (heads_q, heads_k) = shape
    padding = None
    if mask is not None and not is_key_padding(mask):
        cells = q.shape[-2], k.shape[-2]
        readable = len(batch) <= 1 and not causal and checks.broadcasts(mask.shape[-2:], cells)
        if not readable or (padding := read_mask(mask)) is None:
            return _declined(layer, "attn_mask other than key padding")
        mask = padding.keys
    elif mask is not None:
        mask = _four_d(mask[(None,) * (2 - mask.dim())], batch, 1, first_row=True)
    q, k, v = _four_d(q, batch, heads_q), _four_d(k, batch, heads_k), _four_d(v, batch, heads_k)
    # SDPA's output follows the query's memory order, and callers `view` it accordingly.
    tokens_first = bool(q.stride(1) < q.stride(2))
    masks = {"attn_mask": mask, "is_causal": causal, "align": align, "scale": call.scale}
    if (config := layer.sparse_config(q, k, v, masks)) is None:
        return None
    if padding is not None and padding.lifts:
        out = _lifted(layer, config, (q, k, v), padding, masks)
        out = out.transpose(1, 2).contiguous().transpose(1, 2) if tokens_first else out
    else:
        out, _ = layer.run(q, k, v, config, masks, tokens_first=tokens_first)
        if padding is not None and padding.rows is not None:
            out = out.where(padding.rows, 0)
    rank = max(x.dim() for x in call[:3])
    return out.reshape((*batch, *out.shape[1:])[-rank:])


def _lifted(
    layer: Layer,
    config: SpargeConfig,
    operands: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    padding: Padding,
    masks: dict[str, Any],
) -> torch.Tensor:
    """Sparse over the real keys, whose scores rise by 1 in real rows, and exact over the rest."""
    assert padding.rows is not None
    real, real_lse = layer.run(*operands, config, masks, return_lse=True)
    others = {**masks, "attn_mask": ~padding.keys}
    rest, rest_lse = layer.run(*operands, None, others, return_lse=True)
    assert real_lse is not None and rest_lse is not None
    return merge_attn([real, rest], [real_lse + padding.rows[..., 0], rest_lse])[0]


def _declined(layer: Layer, cause: str) -> torch.Tensor | None:
    warn_once(f"calls with {cause} run dense")
    layer.ran_dense()
    return None


def _is_plain(x: torch.Tensor) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_nested


def _batch_shape(
    call: Call, mask: torch.Tensor | None
) -> tuple[tuple[int, ...], tuple[int, int]] | None:
    """The broadcast dimensions before the heads, and the heads of q and of k and v.

    None leaves the call to SDPA: it is empty or wrong, or k and v are grouped differently.
    """
    tensors = call[:3]
    if any(x.dim() < 2 or x.numel() == 0 for x in tensors):
        return None
    rank = max(3, *(x.dim() for x in tensors))
    leading = [(1,) * (rank - x.dim()) + tuple(x.shape[:-2]) for x in tensors]
    full = [max(sizes) for sizes in zip(*leading, strict=True)]
    heads_k = max(leading[1][-1], leading[2][-1])
    grouped = call.enable_gqa and full[-1] % heads_k == 0
    shared = [*full[:-1], heads_k if grouped else full[-1]]
    fits = all(map(checks.broadcasts, leading, (full, shared, shared)))
    if mask is not None:
        padded = (1,) * (rank - mask.dim()) + tuple(mask.shape)
        fits = fits and mask.dim() <= rank and checks.broadcasts(padded[:-2], full)
    if not fits:
        warn_once("calls whose k and v do not share one grouping of q's heads run dense")
        return None
    return tuple(full[:-1]), (full[-1], heads_k)


def _four_d(
    x: torch.Tensor, batch: tuple[int, ...], heads: int, first_row: bool = False
) -> torch.Tensor:
    """[B, H, S, D]: a view, unless several batch dimensions cannot be merged in place."""
    x = x[(None,) * (3 - x.dim())]
    if first_row:
        x = x[..., :1, :1, :]
    inner = (heads, *x.shape[-2:])
    return x.expand(*batch, *inner).reshape(-1, *inner)
