"""Which blocks of the attention matrix to compute."""

import copy
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from sparge_rocm._core import checks
from sparge_rocm._core.block_lut import BlockLut
from sparge_rocm._core.block_mask import count_listed, true_first
from sparge_rocm._core.config import TALL_BLOCK, SpargeConfig
from sparge_rocm._core.options import Window
from sparge_rocm._core.problem import Orders
from sparge_rocm._core.util import cdiv, warn_once
from sparge_rocm._patterns import flex
from sparge_rocm._patterns.element_masks import ElementMasks
from sparge_rocm._patterns.flex import FlexBlocks, Pair

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


class BlockPattern:
    """An immutable table of kept blocks, [B|1, H|1, Nq, Nk], that owns its memory.

    Make one with `from_mask`, `from_lut`, `from_flex` or `sparge_rocm.predict`. Only
    `from_flex` masks within a block; otherwise such masks are arguments of `attn`.
    """

    def __init__(
        self,
        _mask: torch.Tensor,
        _block_size: tuple[int, int],
        _seq_lengths: tuple[int, int] | None,
        _visible: torch.Tensor | None = None,
        _window: Window | None = None,
        _orders: tuple[torch.Tensor, torch.Tensor] | None = None,
    ) -> None:
        self._mask = _mask
        self._orders = None if _orders is None else Orders(*_orders)
        self._block_size = _block_size
        self._seq_lengths = _seq_lengths
        self._visible = _visible  # the number of visible blocks; None means all
        self._window = _window  # under which the blocks were predicted, if there was one
        self._tile_size = flex.tile_size(_block_size)
        self._tiles = flex.in_tiles(_mask, _block_size, _seq_lengths)
        self._flex_blocks: FlexBlocks | None = None  # where blocks may be cut, or listed twice
        self._open_axes = (False, False)  # see `flex.open_axes`
        self._element_masks: dict[
            Pair, ElementMasks | None
        ] = {}  # by the batch items and heads evaluated
        self._luts: dict[Hashable, tuple[BlockLut, BlockLut]] = {}  # a cache for the ops

    @classmethod
    def from_mask(
        cls,
        mask: torch.Tensor,
        block_size: int | tuple[int, int] = (128, 128),
        *,
        seq_lengths: tuple[int, int] | None = None,
    ) -> "BlockPattern":
        """From a bool [B|1, H|1, Nq, Nk] map: the Jenga form.

        With `seq_lengths=(Sq, Sk)`, the pattern refuses calls of any other length.
        """
        _check_table("mask", mask, 4, "[B|1, H|1, Nq, Nk]")
        if mask.dtype != torch.bool:
            raise TypeError(f"mask has dtype {mask.dtype}; pass a bool tensor, such as mask != 0")
        sizes = _block_sizes(block_size)
        lengths = None if seq_lengths is None else _pair("seq_lengths", seq_lengths)
        pattern = cls(mask.clone(memory_format=torch.contiguous_format), sizes, lengths)
        if lengths is not None:
            pattern._check_lengths(*lengths)
        return pattern

    @classmethod
    def from_lut(
        cls,
        lut: torch.Tensor,
        counts: torch.Tensor,
        block_size: int | tuple[int, int] = (128, 128),
        *,
        seq_lengths: tuple[int, int] | None = None,
    ) -> "BlockPattern":
        """From delta-coded lists: the VSA form.

        A row of `lut` [B|1, H|1, Nq, Nk] holds its first kept column, then the steps to the next
        ones; only its first `counts` [B|1, H|1, Nq] entries are read. With `seq_lengths`, `lut`
        may be narrower than Nk. Checking the entries waits for the device.
        """
        _check_table("lut", lut, 4, "[B|1, H|1, Nq, Nk]")
        _check_table("counts", counts, 3, "[B|1, H|1, Nq]")
        for name, table in (("lut", lut), ("counts", counts)):
            if table.is_floating_point() or table.is_complex() or table.dtype == torch.bool:
                raise TypeError(f"{name} has dtype {table.dtype}; pass an integer tensor")
        if counts.shape != lut.shape[:-1] or counts.device != lut.device:
            raise ValueError(
                f"counts is {tuple(counts.shape)} on {counts.device}; "
                f"lut needs it to be {tuple(lut.shape[:-1])} on {lut.device}"
            )
        entries = width = lut.shape[-1]
        if seq_lengths is not None:
            width = cdiv(_pair("seq_lengths", seq_lengths)[1], _block_sizes(block_size)[1])
        counts, position = counts.long(), torch.arange(entries, device=lut.device)
        checks.entries(
            "counts", counts, (counts < 0) | (counts > entries), f"must lie in 0..{entries}"
        )
        live, columns = position < counts[..., None], lut.long().cumsum(-1)
        backwards = lut.long() < position.clamp(max=1)
        checks.entries(
            "lut", lut, live & backwards, "must be a first column, or a step of at least 1"
        )
        checks.entries(
            "lut", lut, live & (columns >= width), f"steps past the last block, {width - 1}"
        )
        mask = count_listed(columns, counts, width) != 0
        return cls.from_mask(mask, block_size, seq_lengths=seq_lengths)

    @classmethod
    def from_flex(cls, block_mask: "BlockMask") -> "BlockPattern":
        """From a FlexAttention `BlockMask` and its `mask_mod`, which decides in partial blocks.

        Its blocks may have any size. `mask_mod` is evaluated here, once. If it reads a batch or
        head index that the block mask broadcasts over, that waits for the first call with each
        batch size or head count.
        """
        blocks = flex.blocks_of(block_mask)
        mask = blocks.full + blocks.partial != 0
        sizes = _pair("BLOCK_SIZE", block_mask.BLOCK_SIZE)
        pattern = cls(mask.contiguous(), sizes, _pair("seq_lengths", block_mask.seq_lengths))
        pattern._check_lengths(*block_mask.seq_lengths)
        pattern._flex_blocks, pattern._open_axes = blocks, flex.open_axes(blocks)
        if not any(pattern._open_axes) and pattern._masks_for(mask) is None:
            pattern._flex_blocks = None
        return pattern

    @property
    def block_size(self) -> tuple[int, int]:
        """Queries and keys in a block."""
        return self._block_size

    @property
    def density(self) -> float:
        """Kept blocks over visible blocks; 0 if there are none. Reading it waits for the device."""
        visible = self._mask.numel() if self._visible is None else int(self._visible)
        return int(self._mask.count_nonzero()) / max(visible, 1)

    @property
    def orders(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Which query [B, Hq, Sq] and key [B, Hk, Sk] takes each place, as int64 copies.

        None unless the pattern was predicted with `regroup=True`. Its blocks, and so `to_mask` and
        `to_lut`, are then runs of these places.
        """
        return None if self._orders is None else (self._orders.q.long(), self._orders.k.long())

    def to(self, device: torch.device | str | int) -> "BlockPattern":
        """The same pattern on another device."""
        moved = copy.copy(self)
        moved._mask, moved._luts = self._mask.to(device=device), {}
        moved._tiles = flex.in_tiles(moved._mask, self._block_size, self._seq_lengths)
        moved._orders = self._orders and Orders(*(x.to(device=device) for x in self._orders))
        moved._element_masks = {
            key: x and x.to(moved._mask.device) for key, x in self._element_masks.items()
        }
        return moved

    def to_mask(self) -> torch.Tensor:
        """A bool [B|1, H|1, Nq, Nk] copy. Like `to_lut`, it leaves out any `mask_mod`."""
        return self._mask.clone()

    def to_lut(self) -> tuple[torch.Tensor, torch.Tensor]:
        """(lut, counts) in int32, as `from_lut` takes them. Unused entries are 0."""
        counts = self._mask.sum(-1, dtype=torch.int32)
        columns = true_first(self._mask).int()
        steps = columns.diff(dim=-1, prepend=torch.zeros_like(columns[..., :1]))
        live = torch.arange(steps.shape[-1], device=steps.device) < counts[..., None]
        return steps * live, counts

    def to_flex(self) -> "BlockMask":
        """A FlexAttention `BlockMask` that selects the same cells, compiled or eager."""
        if self._orders is not None:
            raise NotImplementedError(
                "pattern is regrouped, so its blocks are not runs of tokens as a BlockMask's are; "
                "predict it with regroup=False"
            )
        return flex.to_block_mask(
            self._mask, self._flex_blocks, self._block_size, self._seq_lengths
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_luts": {}}  # their keys name streams of this process

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_orders": None, **state})  # older pickles have none

    def __repr__(self) -> str:
        shape, device = tuple(self._mask.shape), self._mask.device
        return f"BlockPattern(shape={shape}, block_size={self._block_size}, device='{device}')"

    def _check_lengths(self, seq_q: int, seq_k: int) -> None:
        if self._seq_lengths is not None and self._seq_lengths != (seq_q, seq_k):
            raise ValueError(
                f"pattern was made for seq_lengths={self._seq_lengths}, "
                f"but q and k have {(seq_q, seq_k)} tokens"
            )
        block_m, block_n = self._block_size
        needed = (cdiv(seq_q, block_m), cdiv(seq_k, block_n))
        if tuple(self._mask.shape[2:]) != needed:
            raise ValueError(
                f"pattern has {tuple(self._mask.shape[2:])} blocks, but seq_lengths "
                f"{(seq_q, seq_k)} at block_size={self._block_size} need {needed}"
            )

    def _check_window(self, window: Window) -> None:
        """Warn if a call sees cells that the prediction's causal mask or window hid."""
        assert self._window is not None and self._seq_lengths is not None
        (low, high, _), (seq_q, seq_k) = self._window, self._seq_lengths
        if high < min(window.max_offset, seq_k - 1) or low > max(window.min_offset, 1 - seq_q):
            warn_once(
                "pattern was predicted with a causal mask or window that this call lacks, so "
                "queries see the hidden keys of its blocks; give attn the same is_causal, window "
                "and align as predict"
            )

    def _tile_for(self, config: SpargeConfig | None) -> Pair:
        """Tall blocks run whole, unless that would widen the PV-skip vote past the config's."""
        if self._block_size != TALL_BLOCK or self._flex_blocks is not None:
            return self._tile_size
        if isinstance(config, SpargeConfig) and config.pv_skip != "none":
            return TALL_BLOCK if config.block_m == TALL_BLOCK[0] else self._tile_size
        return TALL_BLOCK

    def _table_for(self, q: torch.Tensor, k: torch.Tensor, tile: Pair) -> torch.Tensor:
        """The kept tiles as a [B, Hq, Nq, Nk] view, if the pattern fits these operands."""
        self._check_lengths(q.shape[2], k.shape[2])
        mask, (batch, heads) = self._mask, q.shape[:2]
        if not checks.broadcasts(mask.shape[:2], (batch, heads)):
            raise ValueError(
                f"pattern has shape {tuple(mask.shape)}; its batch must be 1 or {batch}, "
                f"and its heads 1 or {heads} (the query heads)"
            )
        if self._orders is not None:
            made_for, given = (
                (x.shape[0], x.shape[1], y.shape[1]) for x, y in (self._orders, (q, k))
            )
            if made_for != given:
                raise ValueError(
                    f"pattern is regrouped for (batch, query heads, KV heads) = {made_for}, "
                    f"but q and k have {given}"
                )
        if mask.device != q.device:
            raise ValueError(
                f"pattern is on {mask.device} but q is on {q.device}; use pattern.to(q.device)"
            )
        return self._tiles_for(q, k, tile).expand(batch, heads, -1, -1)

    def _tiles_for(self, q: torch.Tensor, k: torch.Tensor, tile: Pair) -> torch.Tensor:
        if tile == self._block_size:
            return self._mask
        tile_m, tile_n = tile
        return self._tiles[..., : cdiv(q.shape[2], tile_m), : cdiv(k.shape[2], tile_n)]

    def _masks_for(self, q: torch.Tensor) -> ElementMasks | None:
        """None if every kept tile counts once and whole."""
        if self._flex_blocks is None or self._seq_lengths is None:
            return None
        batch, heads = (int((q if self._open_axes[i] else self._mask).shape[i]) for i in (0, 1))
        if (batch, heads) not in self._element_masks:
            if torch.compiler.is_compiling():
                raise RuntimeError(
                    "pattern's mask_mod reads a batch or head index that its BlockMask broadcasts "
                    "over, and torch.compile cannot evaluate it; call sparge_rocm.warmup first"
                )
            with torch.inference_mode(False):  # a backward pass saves the bitmasks
                sizes = (self._block_size, self._seq_lengths, (batch, heads))
                masks = flex.evaluate(self._flex_blocks, *sizes)
                self._element_masks[batch, heads] = masks and masks.to(self._mask.device)
        return self._element_masks[batch, heads]


def _check_table(name: str, table: torch.Tensor, dims: int, shape: str) -> None:
    checks.tensor(name, table)
    if table.dim() != dims:
        raise ValueError(f"{name} has shape {tuple(table.shape)}; it must be {shape}")


def _pair(name: str, value: object) -> tuple[int, int]:
    if not (
        isinstance(value, Sequence)
        and len(value) == 2
        and all(checks.is_integer(item) and item >= 0 for item in value)
    ):
        raise ValueError(f"{name}={value!r} must be two counts: (queries, keys)")
    return int(value[0]), int(value[1])


def _block_sizes(value: object) -> tuple[int, int]:
    sizes = _pair("block_size", (value, value) if checks.is_integer(value) else value)
    if not all(size > 0 and size % 64 == 0 for size in sizes):
        raise ValueError(
            f"block_size={value!r} is not supported; each side must be a multiple of 64, "
            "and from_flex and range_attn take finer blocks"
        )
    return sizes
