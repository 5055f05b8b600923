"""Know an eager call that has been checked and planned before, and go straight to its plan.

Checking a call takes the host as long as launching its kernels. The verdict depends on the settings
and on how the tensors are laid out, never on their values.
"""

from collections.abc import Sequence
from typing import Any

import torch

from sparge_rocm._core.config import SpargeConfig
from sparge_rocm._core.problem import ON_NVIDIA, SMALL_STORAGE
from sparge_rocm._core.torch_internals import can_skip_dispatcher, has_tangent
from sparge_rocm.backends import dispatch
from sparge_rocm.backends.kernel import Problem

Tensors = tuple[torch.Tensor, torch.Tensor]

_IMMUTABLE = frozenset((type(None), bool, int, float, str, SpargeConfig))


class Repeat:
    """One call. `options` are those of the last one like it, or None if it needs checking.

    Calls that differ only in the layouts of their later tensors may share a slot of the plan cache,
    so that a growing K does not flood it.
    """

    __slots__ = ("_layouts", "_plan", "_slot", "options")

    def __init__(self, slot: list[Any], layouts: list[Any]) -> None:
        self._slot, self._layouts = slot, layouts
        last, options, plan = slot[0] if slot else (None, None, None)
        self.options: Any = options if last == layouts else None
        self._plan = plan

    def run(self, operation: str, problem: Problem, results: Tensors) -> Tensors:
        """The problem may hold nothing but the call's tensors, or views of them, and settings."""
        if self.options is None:
            self._plan = dispatch.plan_for(operation, problem)
            self._slot[:] = [(self._layouts, problem.options, self._plan)]
        dispatch.run(operation, problem, results, plan=self._plan)
        return results


def look_up(tensors: Sequence[Any], *settings: object) -> Repeat | None:
    """None if something observes the call, or it is not plain. `tensors` start with q, k and v."""
    if torch.compiler.is_compiling() or not can_skip_dispatcher(tensors) or has_tangent(tensors):
        return None
    kinds = tuple(map(type, settings))  # or True would pass for 1
    if not _IMMUTABLE.issuperset(kinds):
        return None
    try:
        q, k, v = tensors[:3]
        layouts: list[Any] = [k.data_ptr() == v.data_ptr()]
        for x in tensors:
            layouts += x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16
            layouts.append(
                (ON_NVIDIA and x.is_cuda) or x.untyped_storage().nbytes() < SMALL_STORAGE
            )
    except (AttributeError, RuntimeError):  # None, or a sparse tensor: the checks will say so
        return None
    key = settings, kinds, *layouts[1:4], k.numel().bit_length(), dispatch.device_key(q)
    return Repeat(dispatch.plan_slot(key), layouts)
