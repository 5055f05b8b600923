"""The settings that trade accuracy for speed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from sparge_rocm._core import checks
from sparge_rocm._core.checks import Threshold
from sparge_rocm._core.util import warn_once

BLOCK_SIZES = (64, 128)

TALL_BLOCK = (256, 64)
"""The one shape with a longer side."""

RULES = ("topk", "cdf", "fidelity")

DEFAULT_FIDELITY = 0.6
DEFAULT_LEAST_KEYS = 3328
"""What a row keeps at least under that default. In a model's first layers fill misses little
mass, but the error grows in all the later ones."""

Span = tuple[int | None, int | None]

_RANGES = {
    "topk": (0.0, 1.0),
    "cdf": (0.0, 1.0),
    "fidelity": (0.0, 1.0),
    "sim_threshold": (-1.0, 1.0),
    "pv_threshold": (0.0, math.inf),
}
_CHOICES: dict[str, tuple[str, ...] | tuple[int, ...]] = {
    "predictor": ("mean", "probe"),
    "block_m": (*BLOCK_SIZES, TALL_BLOCK[0]),
    "block_n": BLOCK_SIZES,
    "pipeline": ("vsa", "jenga"),
    "pv_skip": ("none", "warp", "block"),
    "quant": ("none", "int8", "int8_fp8"),
}


@dataclass(frozen=True, kw_only=True)
class SpargeConfig:
    """How blocks are chosen and attended. Thresholds take a number or one value per query head.

    Attributes:
        topk: Keep max(1, floor(topk * visible blocks)) in each row. 1 keeps all.
        cdf: Keep the fewest blocks whose predicted mass reaches this. 1 keeps all.
        fidelity: Keep the blocks that fill stands in for worst, and more of them the higher this
            is. 1 keeps all. It needs "probe" and `fill`, and no causal mask or window. With none
            of the three rules, a call that regroups, probes and fills has fidelity=0.6 and keeps
            at least 3328 keys a row, and any other has cdf=0.94 (0.99 if causal). Under "probe", a
            row that would then keep nearly all keeps all.
        regroup: Sort each head's queries and keys by content, so that blocks hold tokens that are
            alike. None does so in long calls that probe and fill, but not in `predict`. It cannot
            go with a causal mask or window.
        predictor: "probe" scores a block by the true softmax mass that four of its queries give
            it; "mean" by the product of its mean Q and mean K, as SpargeAttn does.
        fill: Let each dropped block that no mask cuts join the softmax as one pooled key and
            value for every 32 keys. A call with a pattern reads `attn`'s own `fill` instead.
        sim_threshold: Blocks whose mean cosine self-similarity is at most this are always kept.
        smooth_k: Subtract K's mean before measuring similarity and before quantising.
        attention_sink: Always keep the first key block.
        keep_diagonal: Always keep the blocks on the diagonal and, under a causal mask, the block
            before them. Regrouped blocks have no diagonal.
        dense_tokens: (start, stop) pairs, read as slices. These rows and columns stay dense.
        min_tokens: A call with fewer queries or keys runs dense. None means 0 when a rule or a
            pattern was given, and else the device's break-even in queries times keys.
        block_m: Queries in a block: 64 or 128, or 256 with block_n=64.
        block_n: Keys in a block: 64 or 128.
        pipeline: Whether a CK kernel walks a list ("vsa") or a map ("jenga"). Results are equal.
        pv_skip: Let a group of rows skip a tile whose weights are all negligible.
        pv_threshold: Negligible means at most 2 ** -pv_threshold of the row's largest so far.
        quant: "int8" multiplies Q and K in 8 bits; "int8_fp8" also P and V.
    """

    topk: Threshold | None = None
    cdf: Threshold | None = None
    predictor: Literal["mean", "probe"] = "probe"
    fill: bool = True
    sim_threshold: Threshold | None = None
    smooth_k: bool = True
    attention_sink: bool = True
    keep_diagonal: bool = True
    dense_tokens: Sequence[Span] = ()
    min_tokens: int | None = None
    block_m: int = 128
    block_n: int = 128
    pipeline: Literal["vsa", "jenga"] = "vsa"
    pv_skip: Literal["none", "warp", "block"] = "none"
    pv_threshold: Threshold = 20.0
    quant: Literal["none", "int8", "int8_fp8"] = "none"
    fidelity: Threshold | None = None
    regroup: bool | None = None

    def __post_init__(self) -> None:
        require_one_rule(self.topk, self.cdf, self.fidelity)
        for name in _RANGES:
            value = getattr(self, name)
            if value is not None or name == "pv_threshold":
                object.__setattr__(self, name, check_threshold(name, value))
        for name, allowed in _CHOICES.items():
            checks.choice(name, getattr(self, name), allowed)
        if self.block_m == TALL_BLOCK[0] and self.block_n != TALL_BLOCK[1]:
            raise ValueError(
                f"block_m={self.block_m} needs block_n={TALL_BLOCK[1]}, not {self.block_n}"
            )
        for name in ("fill", "smooth_k", "attention_sink", "keep_diagonal"):
            checks.flag(name, getattr(self, name))
        if self.regroup is not None:
            checks.flag("regroup", self.regroup)
        if self.fidelity is not None and not (self.predictor == "probe" and self.fill):
            raise ValueError(
                f"fidelity={self.fidelity!r} measures what fill misses of the probed mass, but "
                f"predictor={self.predictor!r} and fill={self.fill}; use topk or cdf"
            )
        object.__setattr__(self, "dense_tokens", _spans(self.dense_tokens))
        tokens = self.min_tokens
        if tokens is not None and not (checks.is_integer(tokens) and tokens >= 0):
            raise ValueError(f"min_tokens={tokens!r} must be None or an integer of at least 0")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A config that was pickled before regrouping was calibrated without it."""
        vars(self).update({"fidelity": None, "regroup": False, **state})


def default_cdf(causal: bool) -> float:
    """Higher under a causal mask, where fill is weaker and a few distant keys can matter."""
    return 0.99 if causal else 0.94


def check_threshold(name: str, value: object) -> float | tuple[float, ...]:
    return checks.threshold(name, value, *_RANGES[name])


def require_one_rule(topk: object, cdf: object, fidelity: object = None) -> None:
    rules = zip(RULES, (topk, cdf, fidelity), strict=True)
    if len(given := [(name, value) for name, value in rules if value is not None]) > 1:
        first, second = (f"{name}={value!r}" for name, value in given[:2])
        raise ValueError(f"{first} and {second} are two selection rules; give only one")


def rule_of(config: SpargeConfig) -> str | None:
    """The name of the selection rule that it states."""
    for name in RULES:
        if getattr(config, name) is not None:
            return name
    return None


def with_rule(config: SpargeConfig, rule: str, threshold: Threshold) -> SpargeConfig:
    rules: dict[str, Any] = {**dict.fromkeys(RULES), rule: threshold}
    return replace(config, **rules)


def _spans(value: object) -> tuple[Span, ...]:
    problem = (
        "must be a sequence of (start, stop) pairs of integers or None, such as [(-256, None)]"
    )
    if value is None:
        return ()
    if not isinstance(value, list | tuple):
        raise TypeError(f"dense_tokens={value!r} {problem}")
    # One pair on its own cannot be mistaken for a sequence of pairs.
    pairs = [value] if _is_span(value) else value
    if not all(_is_span(pair) for pair in pairs):
        raise ValueError(f"dense_tokens={value!r} {problem}")
    spans = tuple((_bound(start), _bound(stop)) for start, stop in pairs)
    for start, stop in spans:
        if _is_always_empty(start or 0, stop):
            warn_once(
                f"dense_tokens has the span ({start}, {stop}), which is empty at any length, so it "
                "keeps nothing dense. Spans are slices: the last 256 tokens are (-256, None)"
            )
    return spans


def _is_always_empty(start: int, stop: int | None) -> bool:
    """Bounds that count from different ends meet only at some lengths."""
    return stop is not None and (stop == 0 or ((start < 0) == (stop < 0) and start >= stop))


def _is_span(value: object) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) == 2
        and all(bound is None or checks.is_integer(bound) for bound in value)
    )


def _bound(value: int | None) -> int | None:
    return None if value is None else int(value)
