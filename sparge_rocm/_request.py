"""Validation: from the public arguments to one checked request."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from sparge_rocm import _checks
from sparge_rocm._call import UNBOUNDED, Call, Options
from sparge_rocm._cells import Cells
from sparge_rocm._checks import Threshold
from sparge_rocm._config import SpargeConfig, check_threshold, default_cdf, require_one_rule
from sparge_rocm._pattern import BlockPattern

Window = tuple[int | None, int | None]

BACKENDS = ("auto", "ck", "triton", "torch")

_DEFAULT_CONFIG = SpargeConfig()
_INT32_MAX = 2**31 - 1

# The length below which the default config runs dense. docs/benchmarks.md has the measurements.
_BREAK_EVEN_CPU = 4096
_BREAK_EVEN_GPU = 8192


class Request(NamedTuple):
    """Tensors are [B, H, S, D] views. Unlike a `Call`, a request may be empty or need SDPA."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor | None
    key_mask: torch.Tensor | None
    keep: torch.Tensor | None
    options: Options
    general_mask: torch.Tensor | None  # an attn_mask that is more than key padding, in 4-D
    too_short: bool  # below min_tokens; `options` then keep everything, exactly
    pattern: BlockPattern | None
    cells: Cells | None  # what the pattern's mask_mod keeps of the tiles in `keep`
    dropout_p: float = 0.0
    by_sdpa: bool = False

    @property
    def call(self) -> Call:
        return Call(self.q, self.k, self.v, self.key_mask, self.keep, self.options)


def parse(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor | None,
    attn_mask: torch.Tensor | None = None,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = True,
    topk: Threshold | None = None,
    cdf: Threshold | None = None,
    config: SpargeConfig | None = None,
    pattern: BlockPattern | None = None,
    window: Window | None = None,
    align: str = "top_left",
    layout: str = "bhsd",
    backend: str = "auto",
) -> Request:
    _checks.choice("layout", layout, ("bhsd", "bshd"))
    _checks.choice("align", align, ("top_left", "bottom_right"))
    _checks.choice("backend", backend, BACKENDS)
    _checks.flag("is_causal", is_causal)
    _checks.flag("enable_gqa", enable_gqa)
    config = _DEFAULT_CONFIG if config is None else config
    if not isinstance(config, SpargeConfig):
        raise TypeError(f"config must be a SpargeConfig, not {type(config).__name__}")

    q, k = _operand("q", q, layout), _operand("k", k, layout)
    v = None if v is None else _operand("v", v, layout)
    check_together(q, k, v, enable_gqa, layout)
    key_mask, general_mask = _split_mask(attn_mask, q, k)
    scale, q = _checks.positive_scale(scale, q)
    left, right = _window(window, is_causal)

    keep, cells, (block_m, block_n) = None, None, (config.block_m, config.block_n)
    if pattern is not None:
        _check_pattern(pattern, topk, cdf)
        keep, (block_m, block_n) = pattern._table_for(q, k), pattern._tile_size
        cells = pattern._cells_for(q)

    heads = q.shape[1]
    rule, amount = _rule(topk, cdf, config)
    similarity = -1.0 if config.sim_threshold is None else config.sim_threshold
    options = Options(
        backend=backend,
        scale=scale,
        left=left,
        right=right,
        bottom_right=align == "bottom_right",
        is_part=False,
        shift=0,
        predictor=config.predictor,
        fill=config.fill and pattern is None,
        round_up=amount is None and config.predictor == "probe" and pattern is None,
        by_mass=rule == "cdf",
        amount=_per_head(rule, default_cdf(right == 0) if amount is None else amount, heads),
        sim_threshold=_per_head("sim_threshold", similarity, heads),
        smooth_k=config.smooth_k,
        attention_sink=config.attention_sink,
        keep_diagonal=config.keep_diagonal,
        dense_tokens=_span_bounds(config),
        block_m=block_m,
        block_n=block_n,
        pipeline=config.pipeline,
        pv_skip=config.pv_skip,
        pv_threshold=_per_head("pv_threshold", config.pv_threshold, heads),
        quant=config.quant,
        softcap=0.0,
        deterministic=False,
    )
    min_tokens = config.min_tokens
    if min_tokens is None:
        min_tokens = break_even(q) if amount is None else 0
    too_short = pattern is None and (q.shape[2] < min_tokens or k.shape[2] < min_tokens)
    if too_short:
        options = keeping_all(options)
    return Request(q, k, v, key_mask, keep, options, general_mask, too_short, pattern, cells)


def keeping_all(options: Options) -> Options:
    """Exact attention under the same masks."""
    return options._replace(
        predictor="mean",
        fill=False,
        round_up=False,
        by_mass=False,
        amount=[1.0],
        pv_skip="none",
        quant="none",
    )


def break_even(q: torch.Tensor) -> int:
    return _BREAK_EVEN_CPU if q.is_cpu else _BREAK_EVEN_GPU


def _operand(name: str, x: torch.Tensor, layout: str) -> torch.Tensor:
    _checks.operand(name, x, layout)
    return x.transpose(1, 2) if layout == "bshd" else x


def check_together(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor | None, enable_gqa: bool, layout: str
) -> None:
    _checks.like_q("k", k, q)
    if v is not None:
        _checks.like_q("v", v, q)
    (batch, heads_q, _, dim_q), (batch_k, heads_k, _, dim_k) = q.shape, k.shape
    if batch_k != batch or dim_k != dim_q:
        raise ValueError(
            f"k has batch {batch_k} and head size {dim_k}; q's are {batch} and {dim_q}, "
            "and they must match"
        )
    if v is not None and v.shape[:3] != k.shape[:3]:
        raise ValueError(
            f"v has (batch, heads, tokens) {tuple(v.shape[:3])}; "
            f"k's are {tuple(k.shape[:3])}, and they must match"
        )
    if heads_q == heads_k:
        return
    if heads_k == 0 or heads_q % heads_k:
        raise ValueError(
            f"q has {heads_q} heads and k has {heads_k} under layout={layout!r}; "
            "q's must be a multiple of k's"
        )
    if not enable_gqa and heads_k != 1:  # SDPA broadcasts a single head without being asked
        raise ValueError(
            f"q has {heads_q} heads and k has {heads_k}, but enable_gqa=False; pass enable_gqa=True"
        )


def _split_mask(
    mask: torch.Tensor | None, q: torch.Tensor, k: torch.Tensor
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """(key padding as [B, Sk], any other mask), judged by shape and strides, never by values."""
    if mask is None:
        return None, None
    _checks.tensor("attn_mask", mask)
    if mask.dtype not in (torch.bool, torch.float32, q.dtype):
        raise TypeError(f"attn_mask has dtype {mask.dtype}; use bool, float32 or q's {q.dtype}")
    _checks.beside_q("attn_mask", mask, q)
    cells = (*q.shape[:3], k.shape[2])
    shape = (1,) * (4 - mask.dim()) + tuple(mask.shape)
    if len(shape) != 4 or not _checks.broadcasts(shape, cells):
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


def _window(window: Window | None, is_causal: bool) -> tuple[int, int]:
    if window is None:
        return UNBOUNDED, 0 if is_causal else UNBOUNDED
    if not (
        isinstance(window, list | tuple)
        and len(window) == 2
        and all(side is None or (_checks.is_integer(side) and side >= -1) for side in window)
    ):
        raise ValueError(
            f"window={window!r} must be (left, right): how many keys a query sees on each side, "
            "with -1 or None for no limit"
        )
    left, right = (UNBOUNDED if side is None else min(int(side), _INT32_MAX) for side in window)
    return left, 0 if is_causal else right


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


def _rule(
    topk: Threshold | None, cdf: Threshold | None, config: SpargeConfig
) -> tuple[str, Threshold | None]:
    """The selection rule's name and amount. A shortcut replaces the config's rule."""
    require_one_rule(topk, cdf)
    if topk is not None:
        return "topk", check_threshold("topk", topk)
    if cdf is not None:
        return "cdf", check_threshold("cdf", cdf)
    return ("cdf", config.cdf) if config.topk is None else ("topk", config.topk)


def _per_head(name: str, value: Threshold, heads: int) -> list[float]:
    values = value if isinstance(value, Sequence) else [float(value)]
    if isinstance(value, Sequence) and not _checks.broadcasts([len(value)], [heads]):
        raise ValueError(
            f"{name} has {len(value)} values but q has {heads} heads; "
            "give one number, or one per query head"
        )
    return [min(item, 1e30) for item in values]  # finite in fp32


def _span_bounds(config: SpargeConfig) -> list[int]:
    bounds = []
    for start, stop in config.dense_tokens:
        bounds += [0 if start is None else start, _INT32_MAX if stop is None else stop]
    return [max(-_INT32_MAX, min(bound, _INT32_MAX)) for bound in bounds]
