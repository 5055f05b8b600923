"""Recognise the masks that only encode padding, whatever their shape and dtype."""

import math
import weakref
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import torch

from sparge_rocm._core.torch_internals import assert_async, needs_one_graph
from sparge_rocm._core.util import warn_once

_HIDDEN = -9000.0  # models add -10000, which bf16 rounds up
_ROWS_AT_ONCE = 4096

Kind = Literal["hides", "lifts"] | None


class Padding(NamedTuple):
    keys: torch.Tensor  # bool [B|1, 1, 1, Sk]: the real ones
    rows: torch.Tensor | None = None  # bool [B|1, 1, Sq, 1]. The others give zeros, as SDPA's do.
    lifts: bool = False  # it hides nothing, but adds 1 where query and key are both real


def is_key_padding(mask: torch.Tensor) -> bool:
    """Whether its dtype and strides alone show it."""
    return mask.dtype == torch.bool and all(
        mask.shape[dim] == 1 or mask.stride(dim) == 0 for dim in (-2, -3) if mask.dim() >= -dim
    )


def of_square(mask: torch.Tensor) -> Padding:
    """For a [B, 1, S, S] mask that is known to be a padding mask times itself.

    SDPA adds a float mask to the scores, even one of zeros and ones such as Chroma's.
    """
    diagonal = mask.diagonal(dim1=2, dim2=3)
    real, lifts = diagonal != 0, mask.dtype != torch.bool
    if lifts:
        assert_async((diagonal == real).all(), "attention_mask must hold only zeros and ones")
    return Padding(real[:, :, None], real[..., None], lifts)


class Masks:
    """Reads a model's masks by their values, which waits for the device.

    Layers that share a mask share the wait. Where each builds its own, all are read in the first
    forward pass. If they were of one kind, later passes wait for the first, and the device checks
    the others.
    """

    def __init__(self) -> None:
        self._last: tuple[weakref.ref[torch.Tensor], Hashable, Padding | None] | None = None
        self._earlier: dict[Hashable, set[Kind]] = {}  # by shape and dtype
        self._now: dict[Hashable, set[Kind]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Masks, ()

    def begin(self) -> None:
        """A forward pass begins."""
        for form, kinds in self._now.items():
            self._earlier.setdefault(form, set()).update(kinds)
        self._last, self._now = None, {}

    def padding(self, mask: torch.Tensor) -> Padding | None:
        """What a mask of at most four dimensions pads, or None if it does more."""
        if mask.requires_grad or not (mask.dtype == torch.bool or mask.is_floating_point()):
            return None
        if torch.compiler.is_compiling() and needs_one_graph():
            warn_once("under fullgraph=True, a square or float attn_mask cannot be read as padding")
            return None
        return self._recalled(mask)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _recalled(self, mask: torch.Tensor) -> Padding | None:
        owner = mask if mask._base is None else mask._base
        version = None if mask.is_inference() else mask._version
        view = mask.shape, mask.stride(), mask.storage_offset(), version
        if self._last is not None and self._last[0]() is owner and self._last[1] == view:
            if version is None and (found := self._last[2]) is not None:
                return self._read(mask, "lifts" if found.lifts else "hides")
            return self._last[2]
        form = mask.shape, mask.dtype
        kinds = self._now.setdefault(form, set())
        if len(kinds) == 1 and kinds == self._earlier.get(form):
            (kind,) = kinds
            return kind and self._read(mask, kind)
        readings = _readings(mask)
        fit = torch.stack([fits for _, fits in readings.values()]).tolist()
        kind = next((kind for kind, fits in zip(readings, fit, strict=True) if fits), None)
        kinds.add(kind)
        self._last = weakref.ref(owner), view, kind and readings[kind][0]
        return self._last[2]

    @staticmethod
    def _read(mask: torch.Tensor, kind: Kind) -> Padding:
        padding, fits = _readings(mask)[kind]
        assert_async(fits, "a layer's attn_mask has ceased to be padding; add it to dense_layers")
        return padding


def _readings(mask: torch.Tensor) -> dict[Kind, tuple[Padding, torch.Tensor]]:
    """The padding that it may stand for, and whether it does, without waiting for the device."""
    mask = mask[(None,) * (4 - mask.dim())]
    additive = mask.dtype != torch.bool
    seen = mask[:, :1] == 0 if additive else mask[:, :1]
    keys, rows = seen.any(2, keepdim=True), seen.any(3, keepdim=True)
    fits = []
    for part, real in _in_parts(mask, rows):
        cells = real & keys
        if additive:  # a row that is finite throughout sees every key alike
            hidden = (part <= _HIDDEN).where(real, part == -math.inf)
            fits.append((part == 0).where(cells, hidden).all())
        else:
            fits.append((part == cells).all())
    found: dict[Kind, tuple[Padding, torch.Tensor]] = {
        "hides": (Padding(keys, rows if mask.shape[2] > 1 else None), torch.stack(fits).all())
    }
    if additive and mask.shape[2] == mask.shape[3]:
        rows = (mask[:, :1].diagonal(dim1=2, dim2=3) == 1)[..., None]
        fits = [(part == (real & rows.mT)).all() for part, real in _in_parts(mask, rows)]
        found["lifts"] = Padding(rows.mT, rows, lifts=True), torch.stack(fits).all()
    return found


def _in_parts(mask: torch.Tensor, rows: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
    return list(zip(mask.split(_ROWS_AT_ONCE, 2), rows.split(_ROWS_AT_ONCE, 2), strict=True))
