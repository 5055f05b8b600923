"""Files of Q, K and V. Reading one runs no code that it may hold."""

import contextlib
import io
import json
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from sparge_rocm._core.files import Data
from sparge_rocm.cli import _outputs
from sparge_rocm.cli._capture import Activations

_NAMES = ("q", "k", "v")
_SPELLINGS = {
    "causal": ("causal", "is_causal"),
    "scale": ("scale", "sm_scale", "softmax_scale", "scaling"),
}
_KEYS = (*_NAMES, *_SPELLINGS["causal"], *_SPELLINGS["scale"])
# What attention functions call their other arguments, with the values that change nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("attn_mask", "attention_mask", "key_padding_mask", "mask"), ()),
    **dict.fromkeys(("attn_bias", "bias", "alibi_slopes", "sink", "sinks", "pattern"), ()),
    **dict.fromkeys(("cu_seqlens", "cu_seqlens_q", "cu_seqlens_k"), ()),
    **dict.fromkeys(("window", "window_size", "sliding_window"), (-1, (-1, -1), [-1, -1])),
    **dict.fromkeys(("dropout", "dropout_p", "softcap"), (0,)),
    **dict.fromkeys(("layout", "tensor_layout"), ("bhsd", "BHSD", "HND")),
    "align": ("top_left",),
}
_EXPECTED = 'save them with torch.save({"q": q, "k": k, "v": v}, FILE), each [B, H, S, D]'


def load(path: Path) -> Activations:
    """From a dict with optional "causal" and "scale" entries, or from a (q, k, v) tuple."""
    if not path.is_file():
        raise ValueError(f"{path} is not a file")
    saved = _read_safetensors(path) if path.suffix == ".safetensors" else _read_pickle(path)
    if isinstance(saved, list | tuple) and len(saved) == len(_NAMES):
        saved = dict(zip(_NAMES, saved, strict=True))
    if not isinstance(saved, Mapping):
        raise ValueError(f"{path} holds a {type(saved).__name__}, not q, k and v; {_EXPECTED}")
    q, k, v = (_tensor(path, saved, name) for name in _NAMES)
    # Under that name, a file may also describe something else, such as RoPE's scaling.
    known = _KEYS if _is_scalar(saved.get("scaling")) else _KEYS[:-1]
    if refused := [key for key, value in saved.items() if _changes_attention(key, value)]:
        raise ValueError(
            f"{path} has {', '.join(map(repr, refused))}, which this command cannot apply, so it "
            "would measure another attention; a file may set only causal and scale"
        )
    if unknown := [key for key in saved if key not in known]:
        _outputs.warn(
            f"ignoring {', '.join(map(repr, unknown))} in {path}; the results take account only "
            "of q, k, v, causal and scale"
        )
    read = {key: saved.get(key) for key in known}
    causal, scale = (_setting(path, read, names) for names in _SPELLINGS.values())
    return Activations(q=q, k=k, v=v, causal=bool(causal), scale=scale)


def encode(saved: Activations, path: Path) -> Data:
    """In the format that `load` expects of a file with this name."""
    entries: dict[str, Any] = dict(saved)
    for name in _NAMES:  # or a slice would be saved with all of its storage
        entries[name] = entries[name].clone(memory_format=torch.contiguous_format)
    if path.suffix == ".safetensors":
        for name, dtype in (("causal", torch.bool), ("scale", torch.float64)):
            if (value := entries.pop(name)) is not None:
                entries[name] = torch.tensor(value, dtype=dtype, device="cpu")
        data: bytes = _import_safetensors(path).torch.save(entries)
        return data
    buffer = io.BytesIO()
    torch.save(entries, buffer)
    return buffer.getbuffer()


def _read_pickle(path: Path) -> object:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of odd pickle protocols, before the error below
            return torch.load(path, map_location="cpu", weights_only=True)
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # unpickling arbitrary bytes can raise nearly anything
        raise ValueError(f"{path} is damaged or holds more than tensors; {_EXPECTED}") from error


def _import_safetensors(path: Path) -> Any:
    try:
        import safetensors.torch
    except ImportError as error:
        raise RuntimeError(f"{path} needs `pip install safetensors`") from error
    return safetensors


def _read_safetensors(path: Path) -> object:
    """The header's metadata counts as further entries, bar the format's own."""
    safetensors = _import_safetensors(path)
    try:
        with safetensors.safe_open(path, "pt") as file:
            entries = {
                key: text for key, text in (file.metadata() or {}).items() if key != "format"
            }
        tensors = safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a safetensors file: {error}") from error
    for key, text in entries.items():
        with contextlib.suppress(ValueError):
            entries[key] = json.loads(text.lower().replace("none", "null"))
    return entries | tensors


def _tensor(path: Path, saved: Mapping[str, object], name: str) -> torch.Tensor:
    x = saved.get(name)
    if not isinstance(x, torch.Tensor):
        raise ValueError(f"{path} has no tensor {name!r} among {list(saved)[:8]}; {_EXPECTED}")
    if x.dim() != 4 or not x.is_floating_point() or not x.numel():
        raise ValueError(
            f"{name} in {path} is {x.dtype} {tuple(x.shape)}; it must be a floating-point "
            "[B, H, S, D] tensor that is not empty"
        )
    if not x.float().isfinite().all():
        raise ValueError(f"{name} in {path} holds NaN or infinity, so no error can be measured")
    return x.detach()


def _changes_attention(key: str, value: object) -> bool:
    if key not in _UNSUPPORTED or value is None:
        return False
    if not isinstance(value, torch.Tensor):
        return value not in _UNSUPPORTED[key]
    if key in ("attn_mask", "attention_mask", "mask") and not value.is_floating_point():
        return not value.all()
    return bool(value.any())


def _setting(path: Path, saved: Mapping[str, Any], names: tuple[str, ...]) -> float | None:
    """The value under any of its spellings."""
    given = {}
    for name in names:
        value = saved.get(name)
        if not _is_scalar(value):
            raise ValueError(
                f"{name} in {path} is a {type(value).__name__}; it must be a single value"
            )
        if value is not None:
            given[name] = value.item() if isinstance(value, torch.Tensor) else value
    if len(given) > 1 and not math.isclose(min(given.values()), max(given.values()), rel_tol=1e-6):
        both = " but ".join(f"{name}={value!r}" for name, value in given.items())
        raise ValueError(f"{path} has {both}, which are one setting; keep only one")
    return next(iter(given.values()), None)


def _is_scalar(value: object) -> bool:
    if isinstance(value, torch.Tensor):  # all that safetensors can hold
        return value.numel() == 1 and not value.is_complex()
    return value is None or isinstance(value, int | float)
