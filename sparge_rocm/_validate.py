"""From `attn`'s arguments to a `BlockProblem`."""

import functools
from collections.abc import Sequence
from types import NoneType
from typing import Any, NamedTuple, cast

import torch

from sparge_rocm._core import causal_bias, checks
from sparge_rocm._core.checks import Threshold
from sparge_rocm._core.config import (
    DEFAULT_FIDELITY,
    DEFAULT_LEAST_KEYS,
    SpargeConfig,
    check_threshold,
    default_cdf,
    require_one_rule,
    rule_of,
)
from sparge_rocm._core.options import UNBOUNDED, Options
from sparge_rocm._core.problem import BlockProblem
from sparge_rocm._patterns.block_pattern import BlockPattern
from sparge_rocm._patterns.element_masks import ElementMasks

WindowSize = tuple[int | None, int | None]

_DEFAULT_CONFIG = SpargeConfig()
_INT32_MAX = 2**31 - 1

# The length below which the default config runs dense, as measured in docs/results/benchmarks.md.
_BREAK_EVEN_CPU = 4096
_BREAK_EVEN_GPU = 8192

# From here `regroup=None` cuts the error several times over, in docs/results/accuracy.md. Below,
# the default's least keys leave little to drop. All devices share it, so calibrations carry over.
_REGROUP_FROM = 6144
_REGROUP_FROM_CHANNELS = 32  # with fewer, even noise falls into clusters and no longer looks flat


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
        _check_workspace(workspace, q)

    _, heads, seq_q, head_dim = q.shape
    left, right = (UNBOUNDED, UNBOUNDED) if window is None else _window(window)
    if isinstance(topk, list | tuple) or isinstance(cdf, list | tuple):
        topk, cdf = _Floats.of(topk), _Floats.of(cdf)
    settings: tuple[Any, ...] = (
        *(dropout_p, is_causal, scale, enable_gqa, topk, cdf, config, left, right, align, backend),
        *(return_lse, fill, heads, head_dim, q.is_cpu, orders is not None),
        *(tile_size or ()),
    )
    repeatable = not torch.compiler.is_compiling() and _IMMUTABLE.issuperset(map(type, settings))
    read = _recall if repeatable else _read_settings
    options, if_long, sign, min_tokens, dropout_p = read(*settings)
    too_short = seq_q < min_tokens or k.shape[2] < min_tokens
    # Only where it matters, since each comparison of lengths splits a compiled graph in two.
    may_regroup = if_long is not None and v is not None and not too_short
    if may_regroup and seq_q >= _REGROUP_FROM and k.shape[2] >= _REGROUP_FROM:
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


def keeping_all(options: Options) -> Options:
    """Exact attention under the same masks."""
    return options._replace(
        predictor="mean",
        fill=False,
        round_up=False,
        rule="topk",
        regroup=False,
        threshold=(1.0,),
        pv_skip="none",
        quant="none",
    )


def break_even(on_cpu: bool) -> int:
    return _BREAK_EVEN_CPU if on_cpu else _BREAK_EVEN_GPU


def _read_settings(
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    topk: Threshold | None,
    cdf: Threshold | None,
    config: SpargeConfig | None,
    left: int,
    right: int,
    align: str,
    backend: str,
    return_lse: bool,
    fill: bool,
    heads: int,
    head_dim: int,
    on_cpu: bool,
    has_orders: bool,
    *pattern_tile: int,
) -> tuple[Options, Options | None, int, int, float]:
    """The options; any others for a long call; the scale's sign, min_tokens and dropout_p."""
    checks.choice("align", align, ("top_left", "bottom_right"))
    checks.settings(backend, is_causal=is_causal, enable_gqa=enable_gqa, return_lse=return_lse)
    checks.flag("fill", fill)
    dropout_p = checks.number("dropout_p", dropout_p, 0.0, 1.0)
    config = _DEFAULT_CONFIG if config is None else config
    if not isinstance(config, SpargeConfig):
        raise TypeError(f"config must be a SpargeConfig, not {type(config).__name__}")
    scale, sign = checks.split_scale(scale, head_dim)
    right, predicts = 0 if is_causal else right, len(pattern_tile) == 0
    block_m, block_n = pattern_tile or (config.block_m, config.block_n)
    if fill and predicts and not config.fill:
        raise ValueError("fill=True is for pattern=; without one, set SpargeConfig(fill=True)")
    rule, given = _rule(topk, cdf, config) if predicts else ("cdf", None)
    threshold = _per_head(rule, default_cdf(right == 0) if given is None else given, heads)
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
        fill=config.fill if predicts else fill,
        round_up=given is None and config.predictor == "probe" and predicts,
        rule=rule,
        threshold=threshold,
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
    if_long = None
    if has_orders or (predicts and config.regroup):
        options = _regrouping(options)
    elif predicts and config.regroup is None and _gains_by_regrouping(options, head_dim):
        if_long = _regrouping(options)
    if options.has_window and (options.regroup or rule == "fidelity"):
        setting = "regroup=True" if options.regroup else rule
        raise NotImplementedError(
            f"{'a regrouped pattern' if has_orders else setting} cannot go with is_causal or "
            "window, which act on the tokens' own order; use topk or cdf, and leave regroup as None"
        )
    min_tokens = config.min_tokens
    if min_tokens is None:
        min_tokens = break_even(on_cpu) if given is None else 0
    return options, if_long, sign, min_tokens if predicts else 0, dropout_p


def _gains_by_regrouping(options: Options, head_dim: int) -> bool:
    approximates = options.predictor == "probe" and options.fill and not options.keeps_all
    return approximates and not options.has_window and head_dim >= _REGROUP_FROM_CHANNELS


def _regrouping(options: Options) -> Options:
    """It has a default rule of its own. Only the probe's default rule rounds up."""
    if not (options.round_up and options.fill):
        return options._replace(regroup=True)
    return options._replace(
        regroup=True,
        rule="fidelity",
        threshold=(DEFAULT_FIDELITY,),
        least_kept=DEFAULT_LEAST_KEYS // options.block_n,
    )


class _Floats(tuple[float, ...]):
    """Per-head values that can key a cache. In a plain tuple, True would pass for 1.0."""

    @classmethod
    def of(cls, value: Any) -> Any:
        plain = isinstance(value, list | tuple) and not torch.compiler.is_compiling()
        return cls(value) if plain and set(map(type, value)) == {float} else value


_IMMUTABLE = frozenset((type(None), bool, int, float, str, _Floats, SpargeConfig))

# Reading the settings takes as long as launching the kernels, and a model repeats a few of them.
_recall = functools.lru_cache(maxsize=1024, typed=True)(_read_settings)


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


def _window(window: WindowSize) -> list[int]:
    sides = []
    for side in window if isinstance(window, list | tuple) and len(window) == 2 else ():
        if side is None or (checks.is_integer(side) and side >= -1):
            sides.append(UNBOUNDED if side is None else min(int(side), _INT32_MAX))
    if len(sides) != 2:
        raise ValueError(
            f"window={window!r} must be (left, right): how many keys a query sees on each side, "
            "with -1 or None for no limit"
        )
    return sides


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
    """The selection rule's name and threshold. A shortcut replaces the config's rule."""
    require_one_rule(topk, cdf)
    if topk is not None:
        return "topk", check_threshold("topk", topk)
    if cdf is not None:
        return "cdf", check_threshold("cdf", cdf)
    rule = rule_of(config) or "cdf"
    return rule, getattr(config, rule)


def _per_head(name: str, value: Threshold, heads: int) -> tuple[float, ...]:
    values = value if isinstance(value, Sequence) else [float(value)]
    if isinstance(value, Sequence) and not checks.broadcasts([len(value)], [heads]):
        raise ValueError(
            f"{name} has {len(value)} values but q has {heads} heads; "
            "give one number, or one per query head"
        )
    # In fp32 they stay finite, and a negative one does not round to -0.
    return tuple(-1.0 if item < 0 else min(item, 1e30) for item in values)


def _span_bounds(config: SpargeConfig) -> tuple[int, ...]:
    bounds = []
    for start, stop in config.dense_tokens:
        bounds += [0 if start is None else start, _INT32_MAX if stop is None else stop]
    return tuple(max(-_INT32_MAX, min(bound, _INT32_MAX)) for bound in bounds)


def _check_workspace(workspace: torch.Tensor, q: torch.Tensor) -> None:
    checks.tensor("workspace", workspace)
    if workspace.dtype != torch.uint8:
        raise TypeError(f"workspace has dtype {workspace.dtype}; it must be torch.uint8")
    if workspace.dim() != 1 or not workspace.is_contiguous():
        raise ValueError(
            f"workspace has shape {tuple(workspace.shape)} and strides {workspace.stride()}; "
            "it must be a contiguous vector"
        )
    checks.beside_q("workspace", workspace, q)
