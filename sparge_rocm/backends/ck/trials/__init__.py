"""Trials run CK instances on a made-up input, and compare them with the reference.

Each family of kernels has a module here: a `Trial` class, and the function that `Family` describes.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import Field
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import torch

from sparge_rocm.codegen._spec import KernelSpec

Size = Literal["small", "large"]


class Outcome(NamedTuple):
    error: float  # the greatest, as a fraction of what is allowed
    fault: str | None


class Trial(Hashable, Protocol):
    """A frozen dataclass of the choices that decide which instances run, and which of their paths.

    A device keeps one verdict for equal trials, so no field is a size of the caller's.
    """

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    @property
    def size(self) -> Size:
        """A field. "large" has more batch items, heads and tokens than first use can afford."""

    def specs(self) -> list[KernelSpec]:
        """The instances that `run` launches, at either size."""

    def run(self, device: torch.device) -> Outcome:
        """Waits for the device, which must be the current one. The reference runs on the CPU.

        It launches the kernels itself, since the dispatcher would ask for this very verdict. It
        depends on no default of torch's, and leaves the global random state alone.
        """


class Family(Protocol):
    """A module of this package."""

    def trials_for(self, specs: Sequence[KernelSpec]) -> Sequence[Trial]:
        """Small trials that together run all of the family's instances among `specs`."""


def judge(*measures: tuple[str, float, float]) -> Outcome:
    """Each measure is a name, such as "the error of dq", its value and its limit. NaN fails."""
    for name, error, limit in measures:
        if not error <= limit:
            return Outcome(math.inf, f"{name} is {error:.3g}, where {limit:.3g} is allowed")
    return Outcome(max(error and error / limit for _, error, limit in measures), None)


def poisoned_workspace(size: int, device: torch.device) -> torch.Tensor:
    """Whatever a kernel fails to write is NaN as a float, and -1 as an integer."""
    return torch.full([size], 255, dtype=torch.uint8, device=device)
