"""Every private torch function that the package calls, each with a public fallback.

A fallback gives the same result more slowly. It takes over when torch lacks the private name.
Where no public function can do the work, the fallback says so.
"""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
import torch.utils.checkpoint
from torch.autograd import forward_ad
from torch.utils.module_tracker import ModuleTracker

if torch.__version__ < "2.11":  # not a requirement in the metadata: pip would replace a ROCm build
    raise ImportError(f"sparge_rocm needs torch 2.11 or later, and found {torch.__version__}")

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _private(path: str, fallback: Callable[..., Any] | None) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return fallback


def _exchange_device(index: int) -> int:
    previous = torch.cuda.current_device()
    torch.cuda.set_device(index)
    return previous


def _assert_now(condition: torch.Tensor, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _multiply(cycles: int) -> None:
    square = torch.ones(4096, 4096, device="cuda")
    for _ in range(max(1, cycles // 5_000_000)):
        torch.mm(square, square)


def _cannot_follow_checkpoints() -> NoReturn:
    raise NotImplementedError(
        f"sparge_rocm cannot follow gradient checkpoints in torch {torch.__version__}"
    )


current_stream: Callable[[int], int] = _private(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
"""The handle of a GPU's current stream."""

enter_device: Callable[[int], int] = _private("cuda._exchange_device", _exchange_device)
"""Make a GPU current, and return the one that was."""

leave_device: Callable[[int], int] = _private("cuda._maybe_exchange_device", _exchange_device)
"""The same, but it creates no context on a GPU that has none."""

assert_async: Callable[[torch.Tensor, str], None] = _private("_assert_async", _assert_now)

keep_gpu_busy: Callable[[int], None] = _private("cuda._sleep", _multiply)
"""For about so many cycles."""

cpu_flash_attention: Callable[..., tuple[torch.Tensor, torch.Tensor]] | None = _private(
    "ops.aten._scaled_dot_product_flash_attention_for_cpu", None
)
"""The kernel behind SDPA on a CPU, which also gives lse. Without it, scores are written out."""

cudnn_attention = _private("ops.aten._scaled_dot_product_cudnn_attention", None)
"""SDPA's cuDNN kernel, which also gives lse. Without it, `bench` has only slower peers."""

backward_pass: Callable[[], int] = _private(
    "_C._current_graph_task_id", lambda: 0 if ModuleTracker().is_bw else -1
)
"""The number of the backward pass that this thread works for, or -1."""

forward_ad_is_on: Callable[[], bool] = _private("_C._is_fwd_grad_enabled", lambda: False)
"""False within an autograd Function's `forward`."""

function_modes: Callable[[], list[object]] = _private(
    "overrides._get_current_function_mode_stack", _cannot_follow_checkpoints
)

SET_GRAD_ENABLED: object = _private("_C._set_grad_enabled", None)
"""What a function mode sees of a checkpoint's `no_grad`, even if the module inside is compiled."""

CHECKPOINT_FRAME: Any = _private("utils.checkpoint._CheckpointFrame", None)
"""The class whose constructor gets a non-reentrant checkpoint's function, as its first argument."""

_OBSERVERS: tuple[Callable[[], object], ...] = tuple(
    _private(f"_C.{name}", lambda: True)
    for name in (
        "_len_torch_dispatch_stack",
        "_is_torch_function_mode_enabled",
        "_are_functorch_transforms_active",
        "_get_tracing_state",
        "_autograd._profiler_enabled",
    )
)


def can_skip_dispatcher(tensors: Sequence[torch.Tensor | None]) -> bool:
    """Whether the dispatcher would only pass an eager call on, taking as long as a kernel."""
    records = torch.is_grad_enabled()
    for x in tensors:
        if x is not None and (
            type(x) is not torch.Tensor
            or (records and x.requires_grad)
            or not (x.is_cuda or x.is_cpu)
        ):
            return False
    for is_observing in _OBSERVERS:  # noqa: SIM110, since a generator takes twice as long
        if is_observing():
            return False
    return True


def has_tangent(tensors: Sequence[torch.Tensor | None]) -> bool:
    """Whether forward-mode differentiation follows any of them."""
    return getattr(forward_ad, "_current_level", 0) >= 0 and any(
        x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors
    )


def run_while_tracing(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing dynamo takes."""
    if "torch._dynamo" in sys.modules:
        return torch.compiler.assume_constant_result(function)
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_tracing
def needs_one_graph() -> bool:
    """Whether this trace is for `fullgraph=True`. If not known, a graph break will say so."""
    tracer = _private("_dynamo.symbolic_convert.InstructionTranslator.current_tx", None)
    return tracer is not None and bool(getattr(tracer(), "one_graph", False))


def break_graph() -> None:
    if hasattr(torch._dynamo, "graph_break"):
        torch._dynamo.graph_break()
    else:
        torch.compiler.disable(lambda: None)()


def call_on_base_class(
    function: Callable[..., Any], subclass: type, arguments: Any, keywords: Any
) -> Any:
    """Call a tensor method from within a subclass's `__torch_function__`."""
    if not hasattr(torch._C, "DisableTorchFunctionSubclass"):
        return torch.nn.Parameter.__torch_function__(function, (subclass,), arguments, keywords)
    with torch._C.DisableTorchFunctionSubclass():
        return function(*arguments, **keywords)
