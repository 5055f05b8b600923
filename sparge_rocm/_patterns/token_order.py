"""Reorder image and video tokens so that a block holds neighbours."""

import copy
import math
from collections.abc import Sequence
from typing import Literal

import torch

from sparge_rocm._core import checks
from sparge_rocm._patterns import curves

# 128 tokens each, in which every run of 32 or 64 is also compact.
_DEFAULT_TILES = {2: (16, 8), 3: (2, 8, 8)}
_TOKEN_DIMS = {"bhsd": 2, "bshd": 1}


class TokenOrder:
    """An immutable permutation of a sequence that holds a row-major grid, and perhaps text.

    Apply it to q, k and v after positional embedding, and undo it on the output. That leaves dense
    attention unchanged unless a mask depends on positions, as `is_causal` and `window` do.

    Args:
        grid: (T, H, W) or (H, W), counted in tokens.
        method: Follow a "hilbert" curve, or go through the grid by "tiles".
        tile: A tile's sides. The default is (2, 8, 8) or (16, 8).
        text_before: Tokens ahead of the grid, which stay in place.
        text_after: Tokens behind the grid, which stay in place.
    """

    def __init__(
        self,
        grid: Sequence[int],
        method: Literal["hilbert", "tiles"] = "hilbert",
        *,
        tile: Sequence[int] | None = None,
        text_before: int = 0,
        text_after: int = 0,
    ) -> None:
        grid = _sides("grid", grid, (2, 3), "(T, H, W) or (H, W)")
        checks.choice("method", method, ("hilbert", "tiles"))
        before, after = _count("text_before", text_before), _count("text_after", text_after)
        if method == "tiles":
            tile = _DEFAULT_TILES[len(grid)] if tile is None else tile
            tile = _sides("tile", tile, (len(grid),), f"{len(grid)} sides, like the grid")
            cells = torch.from_numpy(curves.by_tiles(_in_3d(grid), _in_3d(tile)))
            # The last cells fill the gap after the text, so that tiles start where blocks do.
            cells = cells.roll(-before % math.prod(map(min, tile, grid)))
        elif tile is None:
            cells = torch.from_numpy(curves.by_hilbert_curve(_in_3d(grid)))
        else:
            raise ValueError(f"tile={tile!r} has no effect on a Hilbert curve; add method='tiles'")

        self._arguments = (
            f"{grid}, {method!r}, tile={tile}, text_before={before}, text_after={after}"
        )
        with torch.inference_mode(False):  # autograd saves the indices, whenever they were made
            self._indices = torch.arange(before + len(cells) + after, device="cpu")
            self._indices[before : before + len(cells)] = before + cells
            self._inverse = self._indices.argsort()

    @property
    def indices(self) -> torch.Tensor:
        """An int64 [S] copy: position i of the new order holds token `indices[i]` of the old."""
        return self._indices.clone()

    def to(self, device: torch.device | str | int) -> "TokenOrder":
        """The same order, for tensors on another device."""
        moved = copy.copy(self)
        with torch.inference_mode(False):
            moved._indices = self._indices.to(device=device)
            moved._inverse = self._inverse.to(device=device)
        return moved

    def apply(
        self, x: torch.Tensor, *, layout: str | None = None, dim: int | None = None
    ) -> torch.Tensor:
        """A reordered copy of `x`.

        Give a 4-D tensor's `layout`, "bhsd" (the default) or "bshd"; or any tensor's token `dim`.
        """
        return self._gather(x, self._indices, layout, dim)

    def undo(
        self, x: torch.Tensor, *, layout: str | None = None, dim: int | None = None
    ) -> torch.Tensor:
        """A copy of `x` in the original order. Takes `apply`'s arguments."""
        return self._gather(x, self._inverse, layout, dim)

    def __len__(self) -> int:
        return len(self._indices)

    def __repr__(self) -> str:
        return f"TokenOrder({self._arguments})"

    def _gather(
        self, x: torch.Tensor, indices: torch.Tensor, layout: str | None, dim: int | None
    ) -> torch.Tensor:
        checks.tensor("x", x)
        dim = _token_dim(x, layout, dim)
        if x.shape[dim] != len(indices):
            raise ValueError(
                f"x has shape {tuple(x.shape)}, so {x.shape[dim]} tokens in dimension {dim}, but "
                f"{self!r} orders {len(indices)}; check the grid, the text and layout= or dim="
            )
        if x.device != indices.device:
            raise ValueError(
                f"the order is on {indices.device} but x is on {x.device}; use order.to(x.device)"
            )
        return x.index_select(dim, indices)


def _token_dim(x: torch.Tensor, layout: str | None, dim: int | None) -> int:
    if dim is None:
        layout = "bhsd" if layout is None else layout
        checks.choice("layout", layout, tuple(_TOKEN_DIMS))
        if x.dim() != 4:
            raise ValueError(
                f"x has shape {tuple(x.shape)}, but layout={layout!r} needs 4 dimensions; "
                "name the dimension that holds the tokens with dim="
            )
        return _TOKEN_DIMS[layout]
    if layout is not None:
        raise ValueError(f"layout={layout!r} and dim={dim!r} both locate the tokens; give only one")
    if not (checks.is_integer(dim) and -x.dim() <= dim < x.dim()):
        raise ValueError(f"dim={dim!r} is not a dimension of x, which has shape {tuple(x.shape)}")
    return dim


def _sides(name: str, value: object, lengths: tuple[int, ...], form: str) -> tuple[int, ...]:
    if not (
        isinstance(value, Sequence)
        and len(value) in lengths
        and all(checks.is_integer(side) and side >= 1 for side in value)
    ):
        raise ValueError(f"{name}={value!r} must be {form}, each an integer of at least 1")
    return tuple(int(side) for side in value)


def _count(name: str, value: int) -> int:
    if not (checks.is_integer(value) and value >= 0):
        raise ValueError(f"{name}={value!r} must be a number of tokens, 0 or more")
    return int(value)


def _in_3d(sides: Sequence[int]) -> curves.Triple:
    frames, height, width = (1, *sides)[-3:]
    return frames, height, width
