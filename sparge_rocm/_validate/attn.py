"""From `attn`'s arguments to a `BlockProblem`."""

from types import NoneType
from typing import Any, NamedTuple, cast

import torch

from sparge_rocm._core import causal_bias, checks
from sparge_rocm._core.break_even import BreakEven
from sparge_rocm._core.checks import Threshold
from sparge_rocm._core.config import (
    SpargeConfig,
)
from sparge_rocm._core.options import UNBOUNDED, Options
from sparge_rocm._core.problem import BlockProblem
from sparge_rocm._patterns.block_pattern import BlockPattern
from sparge_rocm._patterns.element_masks import ElementMasks
from sparge_rocm._validate.settings import (
    Floats,
    WindowSize,
    keeping_all,
    read_settings,
    window_sides,
)

# From here `regroup=None` cuts the error several times over, in docs/results/accuracy.md. Below,
# the default's least keys leave little to drop. All devices share it, so calibrations carry over.
REGROUP_FROM = 6144


class Request(NamedTuple):
    """A problem, which may be empty, and what else decides how `attn` serves it."""

    problem: BlockProblem
    general_mask: torch.Tensor | None  # an attn_mask that is more than key padding, in 4-D
    dropout_p: float
    too_short: bool  # below min_tokens; the options then keep everything, exactly
    pattern: BlockPattern | None
    element_masks: ElementMasks | None  # what the pattern's mask_mod keeps of its blocks
    return_lse: bool
    by_sdpa: bool = False

    def with_problem(self, **changes: Any) -> "Request":
        return self._replace(problem=self.problem._replace(**changes))


def parse(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor | None,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = True,
    topk: Threshold | None = None,
    cdf: Threshold | None = None,
    config: SpargeConfig | None = None,
    pattern: BlockPattern | None = None,
    window: WindowSize | None = None,
    align: str = "top_left",
    layout: str = "bhsd",
    backend: str = "auto",
    workspace: torch.Tensor | None = None,
    return_lse: bool = False,
    fill: bool = False,
) -> Request:
    """Without a V, the problem only predicts."""
    checks.choice("layout", layout, ("bhsd", "bshd"))
    checks.operands(q, k, v, layout, enable_gqa is not False)
    if layout == "bshd":
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), None if v is None else v.transpose(1, 2)
    key_mask = general_mask = block_mask = element_masks = tile_size = orders = None
    if type(attn_mask) not in (NoneType, torch.Tensor) and causal_bias.is_causal_bias(attn_mask):
        causal_bias.check(attn_mask, q.shape[2], k.shape[2], is_causal, align)
        is_causal, align = True, causal_bias.alignment(attn_mask)
    elif attn_mask is not None:
        key_mask, general_mask = _split_mask(attn_mask, q, k)
    if pattern is not None:
        _check_pattern(pattern, topk, cdf)
        tile_size = pattern._tile_for(config)
        block_mask = pattern._table_for(q, k, tile_size)
        element_masks, orders = pattern._masks_for(q), pattern._orders
        if element_masks is not None and fill is True:
            raise NotImplementedError(
                "fill=True stands in for whole blocks, but pattern has a mask_mod or finer blocks, "
                "whose hidden keys would come back; leave fill out"
            )
    if workspace is not None:
        checks.workspace(workspace, q)

    _, heads, seq_q, head_dim = q.shape
    left, right = (UNBOUNDED, UNBOUNDED) if window is None else window_sides(window)
    if isinstance(topk, list | tuple) or isinstance(cdf, list | tuple):
        topk, cdf = Floats.of(topk), Floats.of(cdf)
    options, if_long, sign, break_even, dropout_p = read_settings(
        *(dropout_p, is_causal, scale, enable_gqa, topk, cdf, config, left, right, align, backend),
        *(return_lse, fill, heads, head_dim, orders is not None),
        *(tile_size or ()),
    )
    break_even = break_even or BreakEven.of_device(q, options)
    too_short = break_even.keys > 0 and not _is_long(break_even, seq_q, k.shape[2], options)
    # Only where it matters, since each comparison of lengths splits a compiled graph in two.
    may_regroup = if_long is not None and v is not None and not too_short
    if may_regroup and seq_q >= REGROUP_FROM and k.shape[2] >= REGROUP_FROM:
        options = cast(Options, if_long)
    problem = BlockProblem(
        q if sign == 1 else q * sign,
        k,
        v,
        key_mask,
        block_mask,
        keeping_all(options) if too_short else options,
        layout == "bshd",
        orders=orders,
    )
    if orders is not None and key_mask is not None and len(options.pv_threshold) > 1:
        raise NotImplementedError(
            "pv_threshold has a value for each head, which a regrouped pattern under key padding "
            "cannot honour; give one number"
        )
    return Request(problem, general_mask, dropout_p, too_short, pattern, element_masks, return_lse)


def _is_long(break_even: BreakEven, seq_q: int, seq_k: int, options: Options) -> bool:
    if options.right == UNBOUNDED or options.bottom_right:
        return break_even.is_reached(seq_q, seq_k)
    seen = seq_q + options.right  # no query sees the later keys
    return break_even.is_reached(seq_q, seq_k) & break_even.is_reached(seq_q, seen)


def _split_mask(
    mask: torch.Tensor, q: torch.Tensor, k: torch.Tensor
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """(key padding as [B, Sk], any other mask), judged by shape and strides, never by values."""
    checks.tensor("attn_mask", mask)
    if mask.dtype not in (torch.bool, torch.float32, q.dtype):
        raise TypeError(f"attn_mask has dtype {mask.dtype}; use bool, float32 or q's {q.dtype}")
    checks.beside_q("attn_mask", mask, q)
    cells = (*q.shape[:3], k.shape[2])
    shape = (1,) * (4 - mask.dim()) + tuple(mask.shape)
    if len(shape) != 4 or not checks.broadcasts(shape, cells):
        raise ValueError(
            f"attn_mask has shape {tuple(mask.shape)}, which does not broadcast to {cells}; "
            f"key padding is bool {(cells[0], 1, 1, cells[3])}"
        )
    mask = mask[(None,) * (4 - mask.dim())]
    for dim in (1, 2):
        if mask.stride(dim) == 0:
            mask = mask.narrow(dim, 0, min(1, mask.shape[dim]))
    if mask.dtype == torch.bool and mask.shape[1] == 1 and mask.shape[2] == 1:
        return mask[:, 0, 0].expand(cells[0], cells[3]), None
    return None, mask


def _check_pattern(pattern: object, topk: object, cdf: object) -> None:
    if not isinstance(pattern, BlockPattern):
        raise TypeError(
            f"pattern must be a BlockPattern, not {type(pattern).__name__}; "
            "see BlockPattern.from_mask, from_lut and from_flex"
        )
    if topk is not None or cdf is not None:
        rule = f"topk={topk!r}" if cdf is None else f"cdf={cdf!r}"
        raise ValueError(
            f"{rule} has no effect with pattern=, which fixes the blocks; give only one"
        )
