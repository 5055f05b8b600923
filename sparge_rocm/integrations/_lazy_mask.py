"""The mask that transformers hands from a model to its attention layers.

To the model's own code it is the float [B, 1, Lq, Lk] mask of eager attention, which every model
understands. But it holds only a description, and its cells are built when something reads them.
"""

from typing import Any, NamedTuple

import torch
from torch.fx.node import map_aggregate
from transformers import masking_utils
from transformers.utils import is_tracing

from sparge_rocm._core.options import UNBOUNDED, Window
from sparge_rocm._core.torch_internals import call_on_base_class

_T = torch.Tensor
# These read no cell. The compiler asks for most of them when a mask enters a graph.
_PROPERTIES = (
    *("shape", "ndim", "dtype", "device", "layout", "requires_grad", "grad", "grad_fn", "_base"),
    *("is_leaf", "is_nested", "is_sparse", "is_mkldnn", "is_quantized", "is_cuda", "_version"),
)
_METHODS = (
    *("size", "dim", "numel", "stride", "storage_offset", "is_floating_point", "is_complex"),
    *("is_conj", "is_neg", "is_inference", "_is_view", "untyped_storage", "__len__"),
)
_METADATA = (
    *(getattr(_T, name).__get__ for name in _PROPERTIES),
    *(getattr(_T, name) for name in _METHODS),
)


class Description(NamedTuple):
    """The last query's diagonal is key `keys - 1`. Later keys are a cache's unwritten slots."""

    keys: int
    causal: bool
    window: tuple[int, int] | None
    padding: torch.Tensor | None  # bool [B, keys]
    starts: tuple[int, ...] | None  # each item's first real key; None while tracing
    solid: bool  # whether all keys from `starts` on are known to be real


class LazyMask(torch.Tensor):
    description: Description
    cells: torch.Tensor | None  # once these exist, the model may have changed them

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            return call_on_base_class(func, cls, args, kwargs)
        mask = args[0] if args else None
        if isinstance(mask, LazyMask) and mask.cells is None:
            if func in (_T.contiguous, _T.detach):
                return mask
            if func is _T.to:  # as between the devices of a split model
                moved = torch.empty(0, dtype=mask.dtype, device=mask.device).to(*args[1:], **kwargs)
                if moved.is_floating_point():
                    return _lazy(mask.description, mask.shape, moved.dtype, moved.device)
        args, kwargs = map_aggregate((args, kwargs), cells_of)
        return func(*args, **kwargs)


def cells_of(mask: Any) -> Any:
    if not isinstance(mask, LazyMask):
        return mask
    if mask.cells is None:
        described, (batch, _, rows, columns) = mask.description, mask.shape
        left, right = described.window or (UNBOUNDED, 0 if described.causal else UNBOUNDED)
        window = Window.of(rows, described.keys, left, right, True)
        queries, keys = (torch.arange(n, device=mask.device) for n in (rows, columns))
        seen = window.holds(queries[:, None], keys)
        if described.padding is not None:
            real = torch.nn.functional.pad(described.padding, (0, columns - described.keys))
            seen = seen & real[:, None, None]
        mask.cells = additive(seen.expand(batch, 1, rows, columns), mask.dtype)
    return mask.cells


def additive(seen: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.where(seen, seen.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


def build(dtype: torch.dtype = torch.float32, **arguments: Any) -> torch.Tensor | None:
    """transformers' mask function. What `attn` cannot express is built as eager attention's."""
    if arguments["q_length"] == 1:
        seen = masking_utils.sdpa_mask(**arguments)  # None, if possible, for SDPA's best kernels
        return None if seen is None else additive(seen, dtype)
    if (described := _describe(**arguments)) is None:
        return masking_utils.eager_mask(dtype=dtype, **arguments)
    hides = described.causal or described.window is not None or described.padding is not None
    if not hides and arguments.get("allow_is_bidirectional_skip"):
        return None
    shape = (arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"])
    return _lazy(described, shape, dtype, arguments.get("device", "cpu"))


def _lazy(described: Description, shape: Any, dtype: torch.dtype, device: Any) -> torch.Tensor:
    if described.padding is not None:
        described = described._replace(padding=described.padding.to(device))
    # Code that reads the storage behind our back gets NaN, and not a plausible result.
    mask = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape).as_subclass(LazyMask)
    mask.description, mask.cells = described, None
    return mask


def _describe(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    attention_mask: torch.Tensor | None = None,
    **arguments: Any,
) -> Description | None:
    if (band := _band(**arguments)) is None:
        return None
    causal, window = band
    keys = kv_length
    if causal or window is not None:
        if isinstance(q_offset, torch.Tensor):  # a static cache counts on the device
            if is_tracing(q_offset):
                return None
            q_offset = int(q_offset)
        keys = q_offset - kv_offset + q_length
        if not (q_length <= keys <= kv_length if causal else keys == kv_length):
            return None
    if attention_mask is None:
        return Description(keys, causal, window, None, (0,) * batch_size, True)
    if attention_mask.dim() != 2 or attention_mask.shape[0] < batch_size:
        return None
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    padding = padding[:batch_size, kv_offset : kv_offset + keys].bool()
    if is_tracing(padding):
        return Description(keys, causal, window, padding, None, False)
    starts, counts = torch.stack([(padding.cumsum(1) == 0).sum(1), padding.sum(1)]).tolist()
    solid = all(start + count == keys for start, count in zip(starts, counts, strict=True))
    whole = solid and not any(starts)
    return Description(keys, causal, window, None if whole else padding, tuple(starts), solid)


def _band(
    mask_function: Any = masking_utils.causal_mask_function,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    config: Any = None,
    **_: Any,
) -> tuple[bool, tuple[int, int] | None] | None:
    """(causal, window), if that is all that the mask function does."""
    if mask_function is masking_utils.causal_mask_function:
        return True, None
    if mask_function is masking_utils.bidirectional_mask_function:
        return False, None
    # transformers withdraws these permissions when it lays anything over a window. It describes
    # chunked attention with the same arguments as a window, so only the config tells them apart.
    if local_size is None or local_size == getattr(config, "attention_chunk_size", None):
        return None
    if allow_is_causal_skip:
        return True, (local_size - 1, 0)
    return (False, (local_size, local_size)) if allow_is_bidirectional_skip else None
