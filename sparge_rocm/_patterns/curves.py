"""Orders of a 3-D grid's cells that keep neighbours close, as row-major cell numbers."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

Triple = tuple[int, int, int]
Cells = npt.NDArray[np.int64]


def by_tiles(grid: Triple, tile: Triple) -> Cells:
    """Tile after tile, each row-major. Those that an edge cuts go last, to keep alignment."""
    sides = np.minimum(tile, grid)[:, None]
    which = np.indices(grid).reshape(3, -1) // sides
    cut = ((which + 1) * sides > np.array(grid)[:, None]).any(0)
    return np.lexsort((*which[::-1], cut)).astype(np.int64)


def by_hilbert_curve(grid: Triple) -> Cells:
    """A Hilbert curve generalised to any size. Every step goes to a cell that shares a face."""

    @functools.cache  # halving makes few distinct sizes, so nearly all the work is in numpy
    def cross(size: Triple) -> Cells:
        if size[1:] == (1, 1):
            return np.indices(size).reshape(3, -1).T
        return _join(_divide(*size), cross)

    return np.ravel_multi_index(tuple(_join(_cover(grid), cross).T), grid).astype(np.int64)


class _Box(NamedTuple):
    """A part of a larger box, which the curve *crosses*.

    To cross a box is to enter it at a corner, visit every cell, and leave at the far end of that
    corner's edge along `axis`.
    """

    corner: Triple
    extent: Triple  # from the corner; negative runs backwards
    axis: int


def _join(boxes: list[_Box], cross: Callable[[Triple], Cells]) -> Cells:
    """Coordinates [cells, 3]. `cross` gives those of a box at the origin, along its first axis."""
    parts = []
    for corner, extent, axis in boxes:
        if 0 not in extent:
            axes = [axis, *sorted({0, 1, 2} - {axis}, key=lambda other: -abs(extent[other]))]
            a, b, c = (abs(extent[index]) for index in axes)
            parts.append(corner + np.sign(extent) * cross((a, b, c))[:, np.argsort(axes)])
    return np.concatenate(parts)


def _can_cross(size: Triple, axis: int) -> bool:
    """Steps alternate between a chessboard's colours, which fixes the colour of the last cell."""
    return size[axis] % 2 == 0 or math.prod(size) % 2 == 1


def _even_half(length: int) -> int:
    return max(2, (length + 1) // 4 * 2)


def _cover(grid: Triple) -> list[_Box]:
    """Boxes that can be crossed one after another, and together make up the grid."""
    boxes: list[_Box] = []
    corner, rest = [0, 0, 0], list(grid)
    while True:
        start, size = (corner[0], corner[1], corner[2]), (rest[0], rest[1], rest[2])
        axes = sorted(range(3), key=lambda axis: -size[axis])
        for axis in axes:
            # Crossing along a much shorter side would slice the box into thin sheets.
            if _can_cross(size, axis) and 2 * size[axis] >= max(size):
                return [*boxes, _Box(start, size, axis)]
        longest, piece = axes[0], rest.copy()
        piece[longest] = _even_half(size[longest])
        boxes.append(_Box(start, (piece[0], piece[1], piece[2]), longest))
        corner[longest] += piece[longest]
        rest[longest] -= piece[longest]


def _divide(a: int, b: int, c: int) -> list[_Box]:
    """Smaller boxes that cross a box along `a`, given that it can be crossed and that b >= c.

    Each is crossed along an even side, or has only odd sides, so it can be crossed in turn.
    """
    if a >= 4 and 2 * a > 3 * b:
        first = _even_half(a)
        return [_Box((0, 0, 0), (first, b, c), 0), _Box((first, 0, 0), (a - first, b, c), 0)]
    if a % 2 == 0 and c >= 3 and 3 * c > 2 * b:
        if c % 2 == 0:
            return _octants(a, b, c)
        if b % 2 == 0:
            return [_swap_last_axes(box) for box in _octants(a, c, b)]
    return _quadrants(a, b, c)


def _quadrants(a: int, b: int, c: int) -> list[_Box]:
    """Hilbert's U: out along b, across, and back. The third side is not divided."""
    left, near = a // 2, _even_half(b)
    return [
        _Box((0, 0, 0), (left, near, c), 1),
        _Box((0, near, 0), (a, b - near, c), 0),
        _Box((a - 1, near - 1, 0), (left - a, -near, c), 1),
    ]


def _octants(a: int, b: int, c: int) -> list[_Box]:
    """The U in three dimensions, for even a and c. The middle boxes hold two octants each."""
    left, near, low = a // 2, _even_half(b), c // 2
    return [
        _Box((0, 0, 0), (left, near, low), 1),
        _Box((0, near, 0), (left, b - near, c), 2),
        _Box((0, near - 1, c - 1), (a, -near, low - c), 0),
        _Box((a - 1, near, c - 1), (left - a, b - near, -c), 2),
        _Box((a - 1, near - 1, 0), (left - a, -near, low), 1),
    ]


def _swap_last_axes(box: _Box) -> _Box:
    (x, y, z), (a, b, c) = box.corner, box.extent
    return _Box((x, z, y), (a, c, b), (0, 2, 1)[box.axis])
