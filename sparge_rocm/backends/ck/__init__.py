"""The CK-tile kernels, for AMD's gfx942 and gfx950. Each is built when a call first needs it."""

import torch

from sparge_rocm._call import Call
from sparge_rocm.backends.ck import _launch, _plan, _self_check, _support

__all__: list[str] = []


def refusal(call: Call) -> str | None:
    if (reason := _support.refusal(call)) or call.options.backend != "auto":
        return reason
    return _self_check.refusal(call)


def workspace_bytes(call: Call) -> int:
    return _plan.problem_of(call).workspace_bytes()


def predict(call: Call, workspace: torch.Tensor) -> torch.Tensor:
    _launch.run(call, workspace)
    return _launch.kept_blocks(call, workspace)


def attend(call: Call, workspace: torch.Tensor, out: torch.Tensor, lse: torch.Tensor) -> None:
    _launch.run(call, workspace, (out, lse))
