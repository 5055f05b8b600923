"""Which denoising steps stay dense, and what the others reuse of earlier ones."""

import contextlib
import math
import numbers
import weakref
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch

from sparge_rocm._core import checks
from sparge_rocm._core.problem import Orders
from sparge_rocm._patterns.block_pattern import BlockPattern
from sparge_rocm.integrations._steps import Position, Reading, Sampler, Signature

_MOST_BRANCHES = 8  # further calls at one timestep are no guidance, and keep nothing


class Kept(NamedTuple):
    """What one call leaves to the like calls of later steps."""

    pattern: BlockPattern | None
    predicted: int  # at this step
    orders: Orders | None
    regrouped: int


class Schedule:
    """One request at a time. `patch` describes the arguments.

    No attribute's value is changed in place, so a copy of `vars` is a snapshot.
    """

    def __init__(
        self,
        dense_steps: float = 0,
        dense_last_steps: float = 0,
        num_steps: int | None = None,
        reuse_patterns: int = 0,
        reuse_orders: int = 0,
    ) -> None:
        self._first = _steps("dense_steps", dense_steps)
        self._last = _steps("dense_last_steps", dense_last_steps)
        self._num_steps = None if num_steps is None else _count("num_steps", num_steps, 1)
        self.reuse_patterns = _count("reuse_patterns", reuse_patterns, 0)
        self.reuse_orders = _count("reuse_orders", reuse_orders, 0)
        self.reuses = bool(reuse_patterns or reuse_orders)
        self.counts = bool(self._first or self._last or self.reuses)  # or else steps are all alike
        self._pipeline: weakref.ref[Any] | None = None
        self.requests = 0  # that have begun
        self.reset()

    def reset(self) -> None:
        """The next call begins a request."""
        self.dense = self._first > 0
        self.position: Position | None = None
        self._kept: Mapping[Hashable, Kept] = {}

    def follow(self, pipeline: object | None) -> None:
        """Take the number of steps from a pipeline. Without one, it must not be missing."""
        if getattr(pipeline, "scheduler", None) is None:
            self._require_length(self._num_steps)
        else:
            with contextlib.suppress(TypeError):
                self._pipeline = weakref.ref(pipeline)

    def require_timestep(self, signature: Signature, model: torch.nn.Module) -> None:
        if self.counts and signature.timestep is None:
            raise ValueError(
                f"a schedule counts steps by the timestep, but {type(model).__name__}.forward "
                f"takes {', '.join(signature.names)}; name the one that holds it as timestep="
            )

    @torch.compiler.disable(  # type: ignore[untyped-decorator]
        reason="A schedule reads the timestep on the host. With fullgraph=True, compile the "
        "blocks, or pass what torch.compile returns to patch."
    )
    def advance(self, signature: Signature, arguments: Mapping[str, Any], falls: bool) -> None:
        """Note a call of the transformer. `falls` says that its timesteps are known to."""
        sampler = Sampler.find(self._pipeline and self._pipeline())
        steps = self._num_steps or (sampler.steps if sampler else None)
        self._require_length(steps)
        now, last = Reading.of(signature, arguments, sampler), self.position
        position = Position.first(now) if last is None else last.after(now, falls, steps)
        step, total = position.step, steps or 0
        ends = bool(self._last) and step >= total - _in_steps(self._last, total)
        self.position, self.dense = position, step < _in_steps(self._first, total) or ends
        self.requests += position.begins_request
        self._kept = {
            key: kept
            for key, kept in self._kept.items()
            if not position.begins_request and any(self._lasting(kept))
        }

    def recall(self, call: Hashable) -> Kept | None:
        """What a call with this layer, shapes and settings may reuse. A stale part is None."""
        kept = None if self.position is None else self._kept.get((call, self.position.branch))
        if kept is None:
            return None
        pattern, orders = self._lasting(kept)
        return kept._replace(
            pattern=kept.pattern if pattern else None, orders=kept.orders if orders else None
        )

    def keep(self, call: Hashable, pattern: BlockPattern, old: Kept | None) -> None:
        """Store a fresh pattern, which was predicted with the orders of `old` if that has any."""
        if self.position is None or len(self.position.prompts) > _MOST_BRANCHES:
            return
        step = self.position.step
        regrouped = step if old is None or old.orders is None else old.regrouped
        wanted = pattern if self.reuse_patterns else None
        kept = Kept(wanted, step, pattern._orders, regrouped)
        self._kept = {**self._kept, (call, self.position.branch): kept}

    def __getstate__(self) -> dict[str, Any]:
        """A copy begins a request of its own."""
        fresh = {"dense": self._first > 0, "position": None, "_pipeline": None}
        return {**vars(self), **fresh, "_kept": {}}

    def _lasting(self, kept: Kept) -> tuple[bool, bool]:
        """Whether its pattern, and its orders, are young enough."""
        assert self.position is not None
        step = self.position.step
        return (
            step - kept.predicted <= self.reuse_patterns,
            step - kept.regrouped <= self.reuse_orders,
        )

    def _require_length(self, steps: int | None) -> None:
        if steps is None and (self._last or isinstance(self._first, float)):
            setting = f"dense_last_steps={self._last}" if self._last else None
            raise ValueError(
                f"{setting or f'dense_steps={self._first}'} needs the number of steps in a "
                "request; pass num_steps=, or patch and call a pipeline"
            )


def _in_steps(amount: float, total: int) -> int:
    return amount if isinstance(amount, int) else math.ceil(round(amount * total, 6))


def _steps(name: str, value: Any) -> float:
    if checks.is_integer(value) and value >= 0:
        return int(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= float(value) <= 1:
        return float(value) or 0
    raise ValueError(
        f"{name}={value!r} must be a number of steps, 0 or more, or a fraction of them from 0.0 "
        "to 1.0"
    )


def _count(name: str, value: Any, least: int) -> int:
    if not checks.is_integer(value) or value < least:
        raise ValueError(f"{name}={value!r} must be a number of steps, {least} or more")
    return int(value)
