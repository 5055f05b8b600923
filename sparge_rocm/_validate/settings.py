"""From the arguments that are not tensors to `Options`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from sparge_rocm._core import checks
from sparge_rocm._core.break_even import BreakEven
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

WindowSize = tuple[int | None, int | None]

_DEFAULT_CONFIG = SpargeConfig()
_INT32_MAX = 2**31 - 1
_REGROUP_FROM_CHANNELS = 32  # with fewer, even noise falls into clusters and no longer looks flat


class Settings(NamedTuple):
    options: Options
    if_long: Options | None  # for a call that is long enough to regroup
    sign: int  # of the scale
    break_even: BreakEven | None  # None is the device's
    dropout_p: float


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


def default_options(is_causal: bool) -> Options:
    """Those of a call with no other argument, but for the scale."""
    masks = UNBOUNDED, UNBOUNDED, "top_left"
    others = "auto", False, False, 1, 1, False
    return _recall(0.0, is_causal, None, True, None, None, None, *masks, *others).options


def read_settings(*settings: Any) -> Settings:
    """`_read`, through a cache, since it takes as long as launching the kernels."""
    if not torch.compiler.is_compiling() and _IMMUTABLE.issuperset(map(type, settings)):
        return _recall(*settings)
    return _read(*settings)


def _read(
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
    has_orders: bool,
    *pattern_tile: int,
) -> Settings:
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
    elif predicts and config.regroup is None and gains_by_regrouping(options, head_dim):
        if_long = _regrouping(options)
    if options.has_window and (options.regroup or rule == "fidelity"):
        setting = "regroup=True" if options.regroup else rule
        raise NotImplementedError(
            f"{'a regrouped pattern' if has_orders else setting} cannot go with is_causal or "
            "window, which act on the tokens' own order; use topk or cdf, and leave regroup as None"
        )
    break_even = None
    if not predicts or config.min_tokens is not None or given is not None:
        break_even = BreakEven.of_min_tokens(config.min_tokens or 0 if predicts else 0)
    return Settings(options, if_long, sign, break_even, dropout_p)


def gains_by_regrouping(options: Options, head_dim: int) -> bool:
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


class Floats(tuple[float, ...]):
    """Per-head values that can key a cache. In a plain tuple, True would pass for 1.0."""

    @classmethod
    def of(cls, value: Any) -> Any:
        plain = isinstance(value, list | tuple) and not torch.compiler.is_compiling()
        return cls(value) if plain and set(map(type, value)) == {float} else value


_IMMUTABLE = frozenset((type(None), bool, int, float, str, Floats, SpargeConfig))

_recall = functools.lru_cache(maxsize=1024, typed=True)(_read)


def window_sides(window: WindowSize | None) -> list[int]:
    if window is None:
        return [UNBOUNDED, UNBOUNDED]
    sides = []
    for side in window if isinstance(window, list | tuple) and len(window) == 2 else ():
        if side is None or ((type(side) is int or checks.is_integer(side)) and side >= -1):
            sides.append(UNBOUNDED if side is None else min(int(side), _INT32_MAX))
    if len(sides) != 2:
        raise ValueError(
            f"window={window!r} must be (left, right): how many keys a query sees on each side, "
            "with -1 or None for no limit"
        )
    return sides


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
