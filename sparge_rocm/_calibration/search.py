"""Find per-head thresholds for an error budget. Heads are independent, so one call tests all."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from sparge_rocm._calibration.budget import ROW_QUANTILE, Budget
from sparge_rocm._calibration.sample import Sample, Tensors, read_samples
from sparge_rocm._core.config import SpargeConfig, rule_of, with_rule
from sparge_rocm._core.util import warn_once

# A ladder holds a threshold's values from the most approximate up to the exact one. A head's
# *rung* is its index in it. The mass that a rule drops runs through all numbers of two digits.
_DROPPED = (digits / 10**places for places in range(2, 7) for digits in range(99, 9, -1))
_MASSES = (0.0, *(round(1 - mass, 6) for mass in _DROPPED), 1.0)
_LADDERS = {
    "cdf": _MASSES,
    "fidelity": _MASSES,
    "topk": tuple(rung / 500 for rung in range(501)),
    "pv_threshold": (*(rung / 2 for rung in range(63)), math.inf),
}
# The search ranks blocks in PyTorch, and a kernel may break near-ties the other way.
_AIM = 0.99
_SELECTION_SHARE = 0.85  # of the budget, when PV-skip needs the rest
_RETREATS = (0.01, 0.1, 1.0)  # fractions of a ladder that a head climbs after each failed check

Rungs = dict[str, torch.Tensor]
"""int64 [Hq] for each field that is being calibrated."""


class Calibration(NamedTuple):
    config: SpargeConfig
    errors: torch.Tensor  # [Hq]: what `attn` gives with that config, on the head's worst sample
    rows: torch.Tensor | None = None  # [quantiles, Hq]: likewise, of the errors of the head's rows


def calibrate(
    samples: Iterable[Tensors],
    *,
    max_l1: float,
    max_row_l1: float | None = None,
    row_quantile: float = ROW_QUANTILE,
    config: SpargeConfig | None = None,
    **attn_arguments: Any,
) -> SpargeConfig:
    """`config` with per-head thresholds that skip as much as an error budget allows.

    The result is checked by running `attn` on every sample. A head that cannot skip anything
    within the budget stays dense.

    Args:
        samples: One layer's (q, k, v) tuples. Their lengths may differ.
        max_l1: The limit on sum |out - dense| / sum |dense|, for each head of each sample.
        max_row_l1: A limit on the same ratio for single rows, which a head's sums can hide.
        row_quantile: The share of the rows, in each head of each sample, that must meet
            `max_row_l1`. 1 is all of them.
        config: All other settings. Its rule is calibrated if it has one; otherwise `fidelity` if it
            probes, fills and has `regroup=True`, and else `cdf`. So is `pv_threshold`, unless
            `pv_skip` is "none".
        attn_arguments: `attn_mask` (key padding), `is_causal`, `scale`, `enable_gqa`, `window`,
            `align`, `layout` and `backend`, as `attn` will get them.

    Raises:
        ValueError: Also if `config.quant` exceeds the budget with every block kept.
    """
    budget = Budget.checked(max_l1, max_row_l1, row_quantile)
    return fit(samples, budget, config, attn_arguments).config


@torch.no_grad()
def fit(
    tensors: Iterable[Tensors],
    budget: Budget,
    config: SpargeConfig | None,
    arguments: Mapping[str, Any],
    reported: Sequence[float] = (),
) -> Calibration:
    """`reported` are the quantiles for the result's `rows`."""
    config = SpargeConfig() if config is None else config
    if not isinstance(config, SpargeConfig):
        raise TypeError(f"config must be a SpargeConfig, not {type(config).__name__}")
    by_fidelity = config.regroup and config.predictor == "probe" and config.fill
    rule = rule_of(config) or ("fidelity" if by_fidelity else "cdf")
    # Samples shorter than min_tokens would run dense, and so pass any threshold.
    base = _with(replace(config, min_tokens=0), {rule: 0.5})
    if base.pv_skip != "none":
        base = replace(base, pv_threshold=math.inf)
    samples = read_samples(tensors, base, arguments, budget.quantiles)
    found, errors, _ = fit_samples(samples, base, rule, budget)
    rows = _worst(x.rows_with(found, reported) for x in samples) if reported else None
    return Calibration(replace(found, min_tokens=config.min_tokens), errors, rows)


def fit_samples(
    samples: Sequence[Sample], base: SpargeConfig, rule: str, budget: Budget
) -> Calibration:
    return _verify(samples, base, _search(samples, base, rule, budget), budget)


def fit_pv_thresholds(sample: Sample, amounts: list[float], max_l1: float) -> list[float]:
    """For a selection that is already fixed."""
    limit = torch.full((sample.heads,), _AIM * max_l1, dtype=torch.float64, device="cpu")
    return _values("pv_threshold", _search_pv([sample], amounts, limit))


def _search(samples: Sequence[Sample], base: SpargeConfig, rule: str, budget: Budget) -> Rungs:
    """Selection first, then PV-skip on the blocks that it keeps."""
    floor = _quantisation_errors(samples, base, budget)
    # The dense output is rounded too. This leaves room for that of another dense kernel.
    rounding = max(torch.finfo(sample.dense.dtype).eps for sample in samples) / 4
    aim = (_AIM * budget.limits - rounding).repeat(1, samples[0].heads)
    aim[:, _untestable_heads(samples)] = -math.inf
    skips = base.pv_skip != "none"

    amounts = _bisect(
        rule,
        lambda values: _worst(x.errors_over(x.select(values)) for x in samples),
        floor + _SELECTION_SHARE * (aim - floor) if skips else aim,
    )
    if not skips:
        return {rule: amounts}
    return {rule: amounts, "pv_threshold": _search_pv(samples, _values(rule, amounts), aim)}


def _search_pv(samples: Sequence[Sample], amounts: list[float], aim: torch.Tensor) -> torch.Tensor:
    kept = [(x, x.select(amounts)) for x in samples]
    return _bisect(
        "pv_threshold", lambda values: _worst(x.errors_over(keep, values) for x, keep in kept), aim
    )


def _quantisation_errors(
    samples: Sequence[Sample], base: SpargeConfig, budget: Budget
) -> torch.Tensor:
    """The part of each head's errors that no threshold removes."""
    if base.quant == "none":
        return budget.limits.new_zeros(())
    errors = _worst(x.errors_with(with_rule(base, "cdf", 1.0)) for x in samples)
    for name, limit, found in zip(budget._fields, budget.limits, errors, strict=False):
        if heads := (found > limit).nonzero()[:, 0].tolist():
            raise ValueError(
                f"{name}={float(limit):g} cannot be met: even with every block kept, "
                f"quant={base.quant!r} exceeds it in heads {heads}, with errors up to "
                f"{float(found.max()):.4g}. Raise {name} above that, or use quant='none'."
            )
    return errors


def _untestable_heads(samples: Sequence[Sample]) -> torch.Tensor:
    """Heads whose blocks are all forced. Any threshold would pass, then fail on longer input."""
    none, every = [0.0] * samples[0].heads, [1.0] * samples[0].heads
    optional = _worst((x.select(none) != x.select(every)).sum((0, 2, 3)) for x in samples)
    if not optional.all():
        warn_once(
            "calibrate leaves heads dense in which the samples have no block that could be "
            "dropped; use samples as long as the real input"
        )
    return optional == 0


def _bisect(
    field: str, measure: Callable[[list[float]], torch.Tensor], limit: torch.Tensor
) -> torch.Tensor:
    """For each head, a rung that was measured within all its limits, or else the top one.

    Error need not fall as the rung rises. Where it does not, a lower rung may pass as well.
    """
    passed = torch.full_like(
        torch.atleast_2d(limit)[0], len(_LADDERS[field]) - 1, dtype=torch.int64
    )
    failed = torch.full_like(passed, -1)
    while (searching := passed - failed > 1).any():
        tried = torch.where(searching, (passed + failed) // 2, passed)
        within = torch.atleast_2d(measure(_values(field, tried)) <= limit).all(0)
        passed = torch.where(searching & within, tried, passed)
        failed = torch.where(searching & ~within, tried, failed)
    return passed


def _verify(
    samples: Sequence[Sample], base: SpargeConfig, rungs: Rungs, budget: Budget
) -> Calibration:
    """Run `attn` as the user will, and move the heads that miss the budget towards dense."""
    climbed = torch.zeros(samples[0].heads, dtype=torch.int64, device="cpu")
    fractions = torch.tensor((0.0, *_RETREATS), dtype=torch.float32, device="cpu")
    while True:
        thresholds = {
            field: _values(field, rung + (fractions[climbed] * len(_LADDERS[field])).ceil().long())
            for field, rung in rungs.items()
        }
        config = _with(base, thresholds)
        errors = _worst(sample.errors_with(config) for sample in samples)
        missed = (errors > budget.limits).any(0) & (climbed < len(_RETREATS))
        if not missed.any():
            return Calibration(config, errors[0])
        climbed += missed


def _values(field: str, rungs: torch.Tensor) -> list[float]:
    ladder = _LADDERS[field]
    return [ladder[rung] for rung in rungs.clamp(max=len(ladder) - 1).tolist()]


def _with(config: SpargeConfig, fields: Mapping[str, Any]) -> SpargeConfig:
    return replace(config, **fields)


def _worst(errors: Iterable[torch.Tensor]) -> torch.Tensor:
    """The largest of each head over the samples, on the CPU. NaN counts as infinite."""
    largest = torch.stack([x.to("cpu", torch.float64) for x in errors]).amax(0)
    return largest.nan_to_num(math.inf, math.inf)
