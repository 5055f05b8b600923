"""Read Q, K and V from a file, without running any code that it may hold."""

import warnings
from collections.abc import Mapping
from pathlib import Path

import torch

from sparge_rocm.cli._capture import Activations

_NAMES = ("q", "k", "v")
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
    causal, scale = (_scalar(path, saved, name) for name in ("causal", "scale"))
    return Activations(q=q, k=k, v=v, causal=bool(causal), scale=scale)


def _read_pickle(path: Path) -> object:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of odd pickle protocols, before the error below
            return torch.load(path, map_location="cpu", weights_only=True)
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # unpickling arbitrary bytes can raise nearly anything
        raise ValueError(f"{path} is damaged or holds more than tensors; {_EXPECTED}") from error


def _read_safetensors(path: Path) -> object:
    try:
        from safetensors import SafetensorError
        from safetensors.torch import load_file
    except ImportError as error:
        raise RuntimeError(f"Reading {path} needs `pip install safetensors`") from error
    try:
        return load_file(path)
    except SafetensorError as error:
        raise ValueError(f"{path} is not a safetensors file: {error}") from error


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


def _scalar(path: Path, saved: Mapping[str, object], name: str) -> float | None:
    value = saved.get(name)
    if isinstance(value, torch.Tensor) and value.numel() == 1:  # all that safetensors can hold
        value = value.item()
    if value is None or isinstance(value, int | float):
        return value
    raise ValueError(f"{name} in {path} is a {type(value).__name__}; it must be a single value")
