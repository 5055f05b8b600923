"""The seam through which the emulator stands in for a GPU. Back ends never import the emulator."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Protocol

import torch


class SimulatedDevice(Protocol):
    """An AMD GPU whose memory is host memory."""

    @property
    def arch(self) -> str: ...

    @property
    def entry_points(self) -> Mapping[str, int]:
        """Addresses of C functions with the names and signatures of the HIP runtime's."""

    def memory(
        self, reads: Iterable[torch.Tensor], writes: Iterable[torch.Tensor]
    ) -> AbstractContextManager[None]:
        """Within this block, kernels may read all these tensors and write the second group.

        An exception inside an entry point cannot cross the C boundary: the entry point returns an
        error code, and the exception is raised on leaving the block.
        """

    def launch(
        self,
        code_object: bytes,
        kernel: str,
        grid: tuple[int, int, int],
        threads: int,
        shared_bytes: int,
        arguments: Sequence[bytes],
    ) -> None:
        """Run a kernel without the entry points. `arguments` are its explicit ones, in order."""


simulated_device: ContextVar[SimulatedDevice | None] = ContextVar("simulated_device", default=None)
