"""The table of kernels, the choice among them, and the one cache of plans."""

import functools
import importlib
import os
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from sparge_rocm._core import checks, tuning
from sparge_rocm._core.device import simulated_device
from sparge_rocm._core.problem import BlockProblem, Stages
from sparge_rocm._core.torch_internals import enter_device, leave_device
from sparge_rocm._core.util import warn_once
from sparge_rocm._core.workspace import ALIGNMENT
from sparge_rocm.backends import handover, regrouped
from sparge_rocm.backends.kernel import Kernel, OutOfScope, Plan, Problem
from sparge_rocm.backends.triton import has_gluon_hopper

MAX_PLANS = 512

BACKEND_VARIABLE = "SPARGE_ROCM_BACKEND"


class Row(NamedTuple):
    module: str  # a `Kernel` under `backends`; its first part is the back end's name
    loads_if: Callable[[torch.Tensor], bool] | None = None  # given a tensor of the problem
    if_timed: bool = False  # it serves only where a timing found it fastest

    @property
    def backend(self) -> str:
        return self.module.partition(".")[0]


KERNELS: dict[str, tuple[Row, ...]] = {
    "predict": (Row("ck.block_fwd"), Row("triton.predict"), Row("torch.predict")),
    "block_fwd": (
        Row("ck.block_fwd"),
        Row("ck.block_fwd_mfma16", if_timed=True),
        Row("triton.sm90.block_fwd", has_gluon_hopper),
        Row("triton.block.fwd"),
        Row("torch.block_fwd"),
    ),
    "block_bwd": (
        Row("ck.block_bwd"),
        Row("triton.sm90.block_bwd", has_gluon_hopper),
        Row("triton.block.bwd"),
        Row("torch.block_bwd"),
    ),
    "varlen_fwd": (
        Row("ck.varlen_fwd"),
        Row("triton.sm90.varlen_fwd", has_gluon_hopper),
        Row("triton.varlen"),
        Row("torch.varlen_fwd"),
    ),
    "regroup": (Row("triton.regroup"), Row("torch.regroup")),
    "reorder": (Row("triton.regroup.reorder"), Row("torch.reorder")),
    "restore": (Row("triton.regroup.restore"), Row("torch.restore")),
    "gather_fwd": (
        Row("ck.gather_fwd"),
        Row("triton.gather.autotune"),
        Row("triton.gather.dense_scan"),
        Row("triton.sm90.gather_fwd", has_gluon_hopper),
        Row("triton.sm90.mla_fwd", has_gluon_hopper),
        Row("triton.gather.fwd"),
        Row("torch.gather_fwd"),
    ),
    "gather_bwd": (
        Row("triton.gather.staged_bwd"),
        Row("triton.gather.bwd"),
        Row("torch.gather_bwd"),
    ),
    "qsa_select": (Row("triton.qsa_select"), Row("torch.qsa_select")),
    "qsa_union": (Row("triton.qsa_union"), Row("torch.qsa_union")),
}
"""Each operation's kernels, fastest first. A back end's most general kernel is its last."""

_REGROUPED = ("predict", "block_fwd")
_ANY_BACK_END = ("block_bwd", "gather_bwd", "regroup", "reorder", "restore")
_NO_WORKSPACE = torch.empty(0, dtype=torch.uint8, device="cpu")


def run(
    operation: str,
    problem: Problem,
    results: Sequence[torch.Tensor],
    workspace: torch.Tensor | None = None,
    plan: Plan | None = None,
) -> None:
    """`plan` is the problem's, if the caller has it."""
    x = problem[0]
    previous = enter_device(x.get_device()) if x.is_cuda else None
    try:
        plan = plan or _look_up(operation, problem)[1]
        if workspace is not None or plan.workspace_bytes:
            workspace = _aligned(workspace, plan.workspace_bytes + ALIGNMENT, x)
        plan.run(problem, results, _NO_WORKSPACE if workspace is None else workspace)
    finally:
        if previous is not None:
            leave_device(previous)


def backend_for(operation: str, problem: Problem) -> str:
    return _look_up(operation, problem)[0]


def plan_for(operation: str, problem: Problem) -> Plan:
    return _look_up(operation, problem)[1]


def workspace_size(operation: str, problem: Problem) -> int:
    """Includes the slack that lets a workspace start at any address."""
    return plan_for(operation, problem).workspace_bytes + ALIGNMENT


@functools.lru_cache(maxsize=MAX_PLANS)
def plan_slot(key: Hashable) -> list[Any]:
    """The cache. A slot is empty until a back end and its plan have been chosen."""
    return []


def device_key(x: torch.Tensor) -> Hashable:
    simulator = simulated_device.get()
    return x.device, None if simulator is None else weakref.ref(simulator)


def _look_up(operation: str, problem: Problem) -> tuple[str, Plan]:
    slot = plan_slot((operation, device_key(problem[0]), problem.plan_key()))
    if not slot:
        with torch.cuda.device_of(problem[0]):
            slot.append(_plan(operation, problem))
    return slot[0]


def _plan(operation: str, problem: Problem) -> tuple[str, Plan]:
    if operation in _REGROUPED and isinstance(problem, BlockProblem) and problem.options.regroup:
        return regrouped.plan(operation, problem, _look_up)
    row = _choose(operation, problem)
    if operation == "block_fwd" and isinstance(problem, BlockProblem):
        kind = tuning.kind_of(problem.q.dtype, problem.head_dim, problem.options)
        if choice := tuning.choices(problem.q.device).get(kind):
            for other in _rivals(row, problem):
                if other.module == choice.kernel and (plan := _plan_instead(row, other, problem)):
                    return other.backend, plan
    return row.backend, _load(row.module).plan(problem)


def candidates(problem: BlockProblem) -> dict[str, Plan]:
    """The forward plans that a timing chooses among, by module. The untimed choice is first."""
    row = _choose("block_fwd", problem)
    plans = {other.module: _plan_instead(row, other, problem) for other in _rivals(row, problem)}
    return {row.module: _load(row.module).plan(problem)} | {x: y for x, y in plans.items() if y}


def _rivals(row: Row, problem: BlockProblem) -> list[Row]:
    """The later kernels, bar torch's. A back end that the user named keeps the call."""
    rows, is_free = KERNELS["block_fwd"], problem.options.backend == _first_backend() == "auto"
    later = [x for x in rows[rows.index(row) + 1 :] if x.backend != "torch"]
    return [x for x in later if is_free or x.backend == row.backend]


def _plan_instead(row: Row, other: Row, problem: BlockProblem) -> Plan | None:
    """`other` attends over the blocks that `row` would keep, if it can."""
    hands_over = other.backend != row.backend and Stages.of(problem).selects
    attended = handover.with_blocks(problem) if hands_over else problem
    if not isinstance(_ask(other.backend, [other._replace(if_timed=False)], attended), Row):
        return None
    plan = _load(other.module).plan
    if hands_over:
        return handover.plan(problem, functools.partial(plan_for, "predict"), plan)
    return plan(problem)


def _first_backend() -> str:
    """A deployment's choice of where `auto` begins."""
    name = os.environ.get(BACKEND_VARIABLE) or "auto"
    checks.choice(BACKEND_VARIABLE, name, checks.BACKENDS)
    return name


def _aligned(given: torch.Tensor | None, needed: int, beside: torch.Tensor) -> torch.Tensor:
    if given is None:
        given = beside.new_empty(needed, dtype=torch.uint8)
    elif given.numel() < needed:
        raise ValueError(
            f"workspace has {given.numel()} bytes but this call needs {needed}; "
            "size it with sparge_rocm.workspace_size"
        )
    slack = -given.data_ptr() % ALIGNMENT
    return given[slack:] if slack else given


def _choose(operation: str, problem: Problem) -> Row:
    """The first kernel that serves, of the named back end or of those native to the device.

    A backward pass or a step of regrouping only prefers the named one: that may have none, or have
    been emulated.
    """
    named, rows = problem.options.backend, KERNELS[operation]
    backends = list(dict.fromkeys(row.backend for row in rows))
    if named != "auto":
        others = ", ".join(map(repr, backends))
        found = (
            _ask(named, rows, problem) or f"it has no {operation} kernel; use {others} or 'auto'"
        )
        if isinstance(found, Row):
            return found
        if operation not in _ANY_BACK_END:
            raise NotImplementedError(f"backend={named!r} cannot serve this call: {found}")
    allowed = checks.BACKENDS[checks.BACKENDS.index(_first_backend()) :]
    for backend in backends:
        if backend not in allowed or not _load(backend).is_native(problem[0].device):
            continue
        if isinstance(found := _ask(backend, rows, problem), Row):
            return found
        if not isinstance(found, OutOfScope):
            warn_once(f"using a slower back end, because {backend} cannot serve this call: {found}")
    raise NotImplementedError(f"no back end has a {operation} kernel for this call")


def _ask(backend: str, rows: Sequence[Row], problem: Problem) -> Row | str:
    """The back end's first kernel that serves, or else the last one's reason, if it has any."""
    reason = ""
    try:
        for row in rows:
            if row.backend != backend or row.if_timed:
                continue
            if row.loads_if is None or row.loads_if(problem[0]):
                kernel: Kernel = _load(row.module)
                if not (reason := kernel.unsupported(problem) or ""):
                    return row
    except ImportError as error:
        return f"it cannot be imported ({error}); install what is missing or use backend='torch'"
    return reason


def _load(module: str) -> Any:
    return importlib.import_module(f"sparge_rocm.backends.{module}")
