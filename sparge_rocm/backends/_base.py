"""What a back end provides."""

from typing import Protocol

import torch

from sparge_rocm._call import Backward, Call


class Backend(Protocol):
    """A back end is a module with these functions.

    Both `predict` and `attend` work on the current stream of the call's device, which is already
    the current device. `workspace` is a uint8 vector of at least `workspace_bytes(call)`, aligned
    to `_workspace.ALIGNMENT`, with arbitrary contents.
    """

    def refusal(self, call: Call) -> str | None:
        """Why this back end cannot serve the call: the argument, its value and what would work."""

    def workspace_bytes(self, call: Call) -> int: ...

    def predict(self, call: Call, workspace: torch.Tensor) -> torch.Tensor:
        """The kept, visible blocks as a new bool [B, Hq, Nq, Nk] tensor."""

    def attend(
        self, call: Call, workspace: torch.Tensor, out: torch.Tensor, lse: torch.Tensor
    ) -> None:
        """Write all of `out` (a [B, Hq, Sq, Dv] view) and `lse` (contiguous fp32 [B, Hq, Sq])."""

    def backward(self, problem: Backward) -> None:
        """Only for a back end that accepts calls with `rows`."""
