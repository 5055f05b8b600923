"""Sparse attention for Hugging Face transformers.

sparge_rocm.integrations.transformers.register()
model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="sparge")
"""

import contextlib
import functools
import itertools
import re
import sys
import threading
from typing import Any

import torch
from packaging.version import Version
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, __version__
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from sparge_rocm._core.util import warn_once
from sparge_rocm.integrations import _indexed_keys, _lazy_mask, _recompute
from sparge_rocm.integrations._layers import Layer, Layers
from sparge_rocm.integrations._lazy_mask import Description, LazyMask

__all__ = ["register"]

_NUMBERED = re.compile(r"(?:model\.)?(?:layers\.)?(\d+)(?:\.self_attn)?")
_RESERVED = re.compile(r"flash|sdpa|flex_attention|^eager$")  # transformers acts on these words
_WITHOUT_ATTENTION = ("conv", "linear_attention", "mamba", "mlp", "moe", "recurrent")
_EAGER_ONLY = ("softcap", "sinks", "output_attentions")
_REFUSED = {
    "indices": f"the model chooses its own keys, and is none of {_indexed_keys.MODEL_TYPES}",
    "block_indices": "the model chooses its own keys",
    "write_index": "continuous batching keeps a paged cache",
}
_UNDESCRIBED = "a mask that is custom, packed or read by the model"
_SHORTEST_SPLIT = 128  # queries; below this, a launch for each item costs more than it gains

_attentions: dict[str, "_Attention"] = {}
_thread = threading.local()  # has its own `attentions` while it recomputes with earlier ones


def register(name: str = "sparge", **settings: Any) -> Layers:
    """Make `attn_implementation=name` available. Calling it again replaces the settings.

    Args:
        name: Register several names to give several models their own settings.
        settings: The arguments of `Layers`. Layers go by their `layer_idx`, as in 14 or "14".
    """
    if Version(__version__) < Version("5.17.dev0"):
        # In early releases, some models mask wrongly for an implementation that they do not know.
        raise ImportError(
            f"register needs transformers 5.17 or later, and found {__version__}. With an older "
            'one, run attn_implementation="sdpa" inside sparge_rocm.integrations.redirect_sdpa.'
        )
    if not isinstance(name, str):
        raise TypeError(f"name is a {type(name).__name__}; pass settings by keyword, as in config=")
    if not re.fullmatch(r"\w+", name) or _RESERVED.search(name):
        raise ValueError(
            f"name={name!r} must be a word that transformers gives no meaning of its own: "
            "without 'flash', 'sdpa' or 'flex_attention' in it, and not 'eager'"
        )
    layers = Layers(**settings)
    layers._named = {_number(key): config for key, config in layers._named.items()}
    if not _attentions:
        _watch_models()
        _recompute.preserve(lambda: [functools.partial(_as_registered, _in_force())])
    _attentions[name] = _Attention(name, layers)
    AttentionInterface.register(name, _attentions[name].forward)
    AttentionMaskInterface.register(name, _lazy_mask.build)
    return layers


def _in_force() -> dict[str, "_Attention"]:
    return dict(getattr(_thread, "attentions", _attentions))


def _as_registered(earlier: dict[str, "_Attention"]) -> contextlib.AbstractContextManager[None]:
    """Bring back, for this thread, the settings that have been replaced since."""
    if earlier == _in_force():
        return contextlib.nullcontext()  # and a compiled layer sees no change
    return _recompute.setting(_thread, attentions=earlier)


def _number(key: str) -> str:
    if not (match := _NUMBERED.fullmatch(key)):
        raise ValueError(
            f"configs or dense_layers name {key!r}; transformers' layers go by number, as in 14, "
            "'14' or 'layers.14'. To name modules by their paths, use redirect_sdpa(model)."
        )
    return str(int(match[1]))


def _watch_models() -> None:
    """Meet each model that takes one of our names.

    transformers accepts any registered name for any model, even one that will never call it.
    """
    resolve = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(resolve)
    def checked(model: Any, requested_attention: str | None, *more: Any, **options: Any) -> str:
        if requested_attention in _attentions and not _uses_interface(type(model)):
            warn_once(f"{type(model).__name__} has its own attention, which runs dense")
            requested_attention = None
        if requested_attention in _attentions:
            _indexed_keys.keep_latents(model, _is_registered)
        return resolve(model, requested_attention, *more, **options)

    PreTrainedModel.get_correct_attn_implementation = checked


def _is_registered(name: str) -> bool:
    return name in _attentions


def _uses_interface(kind: Any) -> bool:
    bases = itertools.takewhile(lambda base: base is not PreTrainedModel, kind.__mro__)
    modules = (sys.modules.get(base.__module__) for base in bases)
    if any(hasattr(module, "ALL_ATTENTION_FUNCTIONS") for module in modules):
        return True
    return kind._can_set_attn_implementation()  # also true of a model that only holds others


class _Attention:
    def __init__(self, name: str, layers: Layers) -> None:
        self._name = name
        self._layers = layers
        self._needs_names = bool(layers._named) or layers._log is not None
        self._unnamed = layers._layer("")

    def forward(
        self,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        dropout: float = 0.0,
        scaling: float | None = None,
        is_causal: bool | None = None,
        **extras: Any,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """From [B, H, S, D] to ([B, S, H, D], attention weights or None)."""
        indices = extras.pop("indices", None) if _indexed_keys.is_known(module) else None
        for name, reason in _REFUSED.items():
            if extras.get(name) is not None:
                raise NotImplementedError(
                    f"{type(module).__name__} passed {name}=, since {reason}; sparge_rocm's "
                    'attention function cannot honour that, so use attn_implementation="sdpa"'
                )
        _recompute.watch_functions()
        q, k, v, mask = query, key, value, attention_mask
        if indices is not None:
            layer = self._settings()._layer(module)
            return _attend_listed(layer, module, q, k, v, mask, indices, dropout, scaling, extras)
        causal = bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
        if q.shape[2] == 1:
            warn_once("single queries run dense")
            return dense(module, q, k, v, mask, False, dropout, scaling, extras)

        layer, described = self._settings()._layer(module), _description(q, k, mask, causal)
        if cause := _obstacle(dropout, extras) or (described is None and _UNDESCRIBED):
            warn_once(f"attention with {cause} runs dense")
            layer.ran_dense()
            return dense(module, q, k, v, mask, causal, dropout, scaling, extras)
        assert described is not None
        if not described.causal and q.shape[2] != k.shape[2]:
            warn_once("cross-attention runs dense")
            layer = self._unnamed.dense()._replace(log=None)
        out = _attend(layer, q, k, v, described, scale=scaling, sinks=extras.get("s_aux"))
        return out.transpose(1, 2).contiguous(), None

    def _settings(self) -> "_Attention":
        return _thread.attentions.get(self._name, self) if hasattr(_thread, "attentions") else self

    def _layer(self, module: Any) -> Layer:
        if not self._needs_names:
            return self._unnamed
        number, config = getattr(module, "layer_idx", None), getattr(module, "config", None)
        if number is None:
            if self._layers._named:
                warn_once(
                    f"{type(module).__name__} has no layer_idx, so configs and dense_layers do "
                    "not reach it; redirect_sdpa(model) names layers by their paths"
                )
            return self._layers._layer(type(module).__name__)
        if hasattr(config, "vocab_size"):  # a vision tower beside it has a depth of its own
            self._layers._require(_attention_layers(config))
        return self._layers._layer(str(number))


def _attention_layers(config: Any) -> list[str]:
    depths = ("num_hidden_layers", "num_decoder_layers", "decoder_layers")
    kinds = getattr(config, "layer_types", None)
    kinds = kinds or [""] * max(getattr(config, depth, None) or 0 for depth in depths)
    return [str(number) for number, kind in enumerate(kinds) if kind not in _WITHOUT_ATTENTION]


def _description(
    q: torch.Tensor, k: torch.Tensor, mask: torch.Tensor | None, causal: bool
) -> Description | None:
    batch, queries, keys = q.shape[0], q.shape[2], k.shape[2]
    if k.shape[0] != batch:
        return None
    if mask is None:
        if causal and keys < queries:
            return None
        # Without a mask, the diagonal starts at the top left, as in an empty static cache.
        return Description(queries if causal else keys, causal, None, None, (0,) * batch, True)
    untouched = isinstance(mask, LazyMask) and mask.cells is None
    return mask.description if untouched and mask.shape == (batch, 1, queries, keys) else None  # type: ignore[attr-defined]


def _obstacle(dropout: float, extras: dict[str, Any]) -> str | None:
    for name in (*_EAGER_ONLY, "position_bias"):
        if _given(extras.get(name)):
            return name
    return "dropout" if dropout else None


def _given(value: object) -> bool:
    return value is not None and value is not False


def _attend_listed(
    layer: Layer,
    module: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    indices: torch.Tensor,
    dropout: float,
    scaling: float | None,
    extras: dict[str, Any],
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The model's lists are exact, so of the layer's settings only the back end counts."""
    if cause := _obstacle(dropout, extras):
        warn_once(f"attention with {cause} runs dense")
        k, v, mask = _indexed_keys.as_dense(module, k, v, mask, indices)
        return dense(module, q, k, v, mask, False, dropout, scaling, extras)
    options = {
        "scaling": q.shape[3] ** -0.5 if scaling is None else scaling,
        "backend": layer.backend,
    }
    out = _indexed_keys.attend(module, q, k, v, mask, indices, **options)
    return out.transpose(1, 2).contiguous(), None


def _attend(
    layer: Layer,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    described: Description,
    **options: Any,
) -> torch.Tensor:
    """Prediction always keeps the first key block, so the first real token has to be in it."""
    keys, causal, window, padding, starts, solid = described
    k, v = k[:, :, :keys], v[:, :, :keys]
    options.update(is_causal=causal, window=window, align="bottom_right", tokens_first=True)
    if padding is None:
        return layer.attend(q, k, v, attn_mask=None, **options)
    padding = padding.to(q.device)
    # A compiled layer leaves the starts unread, since each new set would compile it again.
    starts = None if torch.compiler.is_compiling() else starts
    leads = starts is None or any(starts)
    if starts is not None and leads and causal and q.shape[2] >= _SHORTEST_SPLIT:
        return _attend_each(layer, q, k, v, None if solid else padding, starts, options)
    movable = window is None or (causal and q.shape[2] == keys)
    if leads and movable and layer.config is not None:
        return _attend_rotated(layer, q, k, v, padding, options)
    return layer.attend(q, k, v, attn_mask=padding[:, None, None], **options)


def _attend_each(
    layer: Layer,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    padding: torch.Tensor | None,
    starts: tuple[int, ...],
    options: dict[str, Any],
) -> torch.Tensor:
    """Each prompt runs without its left padding, and so gets the blocks that it would get alone."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    out, first = None, 0
    for start, run in itertools.groupby(starts):
        items = slice(first, first := first + len(list(run)))
        rows = slice(max(0, start - (keys - queries)), None)
        if start == keys:
            continue
        mask = None if padding is None else padding[items, None, None, start:]
        operands = q[items, :, rows], k[items, :, start:], v[items, :, start:]
        part = layer.attend(*operands, attn_mask=mask, **options)
        if out is None:
            out = part.new_zeros(batch, queries, heads, v.shape[3]).transpose(1, 2)
        out[items, :, rows] = part
    return v.new_zeros(batch, heads, queries, v.shape[3]) if out is None else out


def _attend_rotated(
    layer: Layer,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    padding: torch.Tensor,
    options: dict[str, Any],
) -> torch.Tensor:
    """Move each item's left padding behind its first real tokens, all on the device."""
    assert layer.config is not None
    queries, keys = q.shape[2], k.shape[2]
    columns = torch.arange(keys, device=q.device)
    first = padding.int().argmax(1, keepdim=True)
    order = (columns + first) % keys
    if queries != keys:  # every query sees the cached keys, so only their order is free
        end = (first + layer.config.block_n).clamp(max=keys - queries)
        order = torch.where((columns < end) & (first < end), (columns + first) % end, columns)
    k, v, mask = _take(k, order), _take(v, order), padding.gather(1, order)[:, None, None]
    if queries != keys:
        return layer.attend(q, k, v, attn_mask=mask, **options)
    out = layer.attend(_take(q, order), k, v, attn_mask=mask, **options)
    out = _take(out, (columns - first) % keys)
    if options["is_causal"]:  # the padding's own queries saw nothing before they moved
        return torch.where((columns >= first)[:, None, :, None], out, 0)
    return out


def _take(x: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return x.gather(2, tokens[:, None, :, None].expand_as(x))


def dense(
    module: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    causal: bool,
    dropout: float,
    scaling: float | None,
    extras: dict[str, Any],
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """transformers' SDPA function where that is right, and otherwise the model's eager one."""
    mask = _lazy_mask.cells_of(mask)
    needs = [name for name in (*_EAGER_ONLY, "s_aux") if _given(extras.get(name))]
    if not needs:
        if mask is not None and mask.is_floating_point() and mask.dtype != q.dtype:
            mask = mask.to(q.dtype).clamp(min=torch.finfo(q.dtype).min)
        return sdpa_attention_forward(
            module, q, k, v, mask, dropout=dropout, scaling=scaling, is_causal=causal, **extras
        )
    if mask is None and causal:
        mask = torch.ones(1, 1, q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = _lazy_mask.additive(mask, q.dtype)
    eager = _eager_function(type(module), needs[0])
    scaling = q.shape[3] ** -0.5 if scaling is None else scaling
    return eager(module, q, k, v, mask, dropout=dropout, scaling=scaling, **extras)


def _eager_function(kind: type, need: str) -> Any:
    for base in kind.__mro__:
        if eager := getattr(sys.modules.get(base.__module__), "eager_attention_forward", None):
            return eager
    raise NotImplementedError(
        f"{kind.__name__} passed {need}=, which needs its eager_attention_forward, and none was "
        'found; use attn_implementation="eager"'
    )
