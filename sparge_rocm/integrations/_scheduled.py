"""What the integrations for diffusion models return."""

from typing import Any

from sparge_rocm.integrations._layers import Layers
from sparge_rocm.integrations._schedule import Schedule


class Scheduled(Layers):
    """`Layers` that follow a schedule."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._schedule = Schedule()

    def reset(self) -> None:
        """Take the next call for the first step of a request, and drop what was kept for reuse."""
        self._schedule.reset()
