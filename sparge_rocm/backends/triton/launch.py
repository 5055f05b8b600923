"""Record a kernel module's launches once, and replay them for every problem with the same key.

Working out the launches takes several times longer than issuing them, and for a few thousand
tokens longer than the kernels run. So a module describes them to a `Recorder`, on its plan's first
run. The recorder makes late every tensor's address, and the outer strides and length of the
`KV_TENSORS` in an `Operand` or a descriptor. Any other number that may differ between problems of
one plan must come from `size`, `stride` or `late`.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch

from sparge_rocm._core.device import is_constant_table, simulated_device
from sparge_rocm._core.problem import KV_TENSORS
from sparge_rocm._core.torch_internals import current_stream
from sparge_rocm._core.workspace import Buffer, carve, spans_of, total_bytes
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.triton import internals
from sparge_rocm.backends.triton.common import Operand
from sparge_rocm.backends.triton.device import Device
from sparge_rocm.backends.triton.late import (
    PROBLEM,
    RESULTS,
    WORKSPACE,
    Late,
    Replay,
    assemble,
    evaluate,
)

_Problem = TypeVar("_Problem", bound=tuple[Any, ...])
_Recorder = TypeVar("_Recorder", bound="Recorder[Any]")


class Recorder(Generic[_Problem]):
    """Takes the launches of one run. With `directly`, it issues them and records nothing."""

    def __init__(
        self,
        device: Device,
        problem: _Problem,
        results: Sequence[torch.Tensor],
        workspace: torch.Tensor,
        buffers: Mapping[str, Buffer],
        directly: bool,
    ) -> None:
        self._paths: dict[int, str] = {}  # of the problem's tensors, by their identity
        self.device, self.results = device, results
        self.problem: _Problem = self._distinct(problem, "")
        self.given: Any = self.problem  # what late values read, whatever a subclass makes of that
        self.buffers = carve(workspace, buffers)
        self.steps: list[Late] = []
        self.tables: list[torch.Tensor] = []
        self._outputs = [(x, RESULTS.item(i)) for i, x in enumerate(results)] + [
            (workspace, WORKSPACE)
        ]
        self._directly = directly
        self._views: list[torch.Tensor] = []  # alive, so that no other tensor takes their identity

    @property
    def paths(self) -> list[str]:
        return list(self._paths.values())

    def late(self, path: str) -> Late:
        """An attribute of each run's problem."""
        return functools.reduce(lambda x, name: Late(getattr, x, name), path.split("."), PROBLEM)

    def size(self, x: torch.Tensor, dim: int) -> int | Late:
        if dim == 2 and (path := self._paths.get(id(x))) in KV_TENSORS:
            return self.late(f"{path}.shape").item(dim)
        return x.shape[dim]

    def stride(self, x: torch.Tensor | None, dim: int, unused: int = 0) -> int | Late:
        """`unused` stands for that of no tensor, or of a dimension of one element."""
        if x is None or x.shape[dim] == 1:
            return unused
        if dim < 2 and (path := self._paths.get(id(x))) in KV_TENSORS:
            return Late(torch.Tensor.stride, self.late(str(path))).item(dim)
        return x.stride(dim)

    def view(self, x: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """`change(x)` for a tensor of the problem: a view that starts where `x` does."""
        self._views.append(viewed := change(x))
        self._paths[id(viewed)] = self._paths[id(x)]
        return viewed

    def launch(self, kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
        """As `kernel[(programs,)](*arguments, **options)`.

        With `folds=True` the kernel reads `common.program_index`, and may exceed HIP's grid.
        """
        grid = self.device.grid(programs, options.get("num_warps", 4), options.pop("folds", False))
        options.setdefault("enable_fp_fusion", True)  # Triton 3.10 turns it off by default
        values = [evaluate(x, self.given) for x in arguments]
        if self._directly:
            kernel[grid](*values, **options)
            return
        compiled = self.device.compile(kernel, *values, **options)
        given = (*arguments, *(options[name] for name in kernel.arg_names[len(arguments) :]))
        self.steps.append(self.device.launch_step(compiled, grid, list(map(self._bind, given))))

    def _distinct(self, value: Any, path: str) -> Any:
        """With one object for each tensor, even where the caller passed the same one twice."""
        if isinstance(value, torch.Tensor):
            self._paths[id(own := value.detach())] = path[1:]
            return own
        if not hasattr(value, "_fields"):
            return value
        members = zip(value._fields, value, strict=True)
        return value._make(self._distinct(x, f"{path}.{name}") for name, x in members)

    def _bind(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._address(value)
        if isinstance(value, Operand):
            x = value.data
            return self._address(x), self.stride(x, 0), self.stride(x, 1), value.token_stride
        if hasattr(value, "block_shape"):  # a tensor descriptor
            x, dims = value.base, range(len(value.shape))
            strides = tuple(self.stride(x, dim, value.strides[dim]) for dim in dims)
            return internals.LateDescriptor(
                self._address(x), tuple(self.size(x, dim) for dim in dims), strides
            )
        if isinstance(value, tuple):
            return tuple(map(self._bind, value))
        return value

    def _address(self, x: torch.Tensor) -> int | Late:
        if (path := self._paths.get(id(x))) is not None:
            return Late(torch.Tensor.data_ptr, self.late(path))
        for whole, late in self._outputs:
            if 0 <= (offset := x.data_ptr() - whole.data_ptr()) < whole.nbytes:
                start = Late(torch.Tensor.data_ptr, late)
                return Late(operator.add, start, offset) if offset else start
        if not is_constant_table(x):
            raise AssertionError("a launch takes a tensor that its plan could not find again")
        self.tables.append(x)
        return x.data_ptr()


class Launches(Generic[_Recorder]):
    """The launches that `describe` gives its recorder, with these buffers for a workspace."""

    def __init__(
        self,
        device: Device,
        buffers: Mapping[str, Buffer],
        describe: Callable[[_Recorder], None],
        recorder: type[_Recorder],
    ) -> None:
        self._device, self._buffers = device, buffers
        self._describe, self._recorder = describe, recorder
        self._spans = spans_of(buffers)
        self._recorded: tuple[Replay, Callable[[Any], Any], list[torch.Tensor]] | None = None

    @property
    def plan(self) -> Plan:
        return Plan(total_bytes(self._buffers), self.run)

    def run(self, problem: Any, results: Sequence[torch.Tensor], workspace: torch.Tensor) -> None:
        device, x = self._device, problem[0]
        if not device.compiles or (device.launches_directly and internals.is_watched()):
            self._record(problem, results, workspace, directly=True)
            return
        if self._recorded is None:
            recorder = self._record(problem, results, workspace, directly=False)
            getter = operator.attrgetter(*recorder.paths, recorder.paths[0])  # always a tuple
            self._recorded = assemble(recorder.steps), getter, recorder.tables
        replay, inputs, tables = self._recorded
        if x.is_cuda:
            replay(problem, results, workspace, current_stream(x.get_device()))
        elif (simulator := simulated_device.get()) is not None:
            writes = [*results, *map(workspace.__getitem__, self._spans.values())]
            with simulator.memory([*inputs(problem), *tables], writes):
                replay(problem, results, workspace, simulator)

    def run_once(
        self, problem: Any, results: Sequence[torch.Tensor], workspace: torch.Tensor
    ) -> None:
        """For launches that will not be repeated, and so are not worth recording."""
        if self._device.launches_directly:
            self._record(problem, results, workspace, directly=True)
        else:
            self.run(problem, results, workspace)

    def _record(
        self, problem: Any, results: Sequence[torch.Tensor], workspace: torch.Tensor, directly: bool
    ) -> _Recorder:
        recorder = self._recorder(
            self._device, problem, results, workspace, self._buffers, directly
        )
        with self._device.planning(problem[0].device):
            self._describe(recorder)
        return recorder
