"""What a kernel's module provides. docs/internals/adding-a-kernel.md has an example."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from sparge_rocm._core.options import GatherOptions, Options


class Problem(Protocol):
    """One of the NamedTuples of `_core.problem`. Its first field is a tensor on its device."""

    @property
    def options(self) -> Options | GatherOptions: ...
    def plan_key(self) -> Hashable: ...
    def __getitem__(self, field: int, /) -> Any: ...


class Plan(NamedTuple):
    """All that problems with one `plan_key` have in common. It keeps none of their tensors.

    `run(problem, results, workspace)` writes all of `results`, which are new contiguous tensors, on
    the current stream. (A predicted block mask starts as all False.)
    The problem's device is current. `workspace` is a uint8 vector of at least
    `workspace_bytes`, aligned to `workspace.ALIGNMENT`, with arbitrary contents.

    Making a plan must be cheap, since `workspace_size` does: compiling waits for its first run.
    """

    workspace_bytes: int
    run: Callable[[Any, Sequence[torch.Tensor], torch.Tensor], None]


class Kernel(Protocol):
    """A module with these two functions, whose answers hold for every problem with the same key."""

    def unsupported(self, problem: Any) -> str | None:
        """Why it cannot serve the problem: the argument, its value and what would work.

        `auto` logs each distinct reason, so one names no size unless it must.
        """

    def plan(self, problem: Any) -> Plan: ...


class OutOfScope(str):
    """A reason that the caller can do nothing about, and that `auto` therefore does not log."""
