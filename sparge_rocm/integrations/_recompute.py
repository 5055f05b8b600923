"""Give a gradient checkpoint's recomputation the attention that its forward pass had.

By then a `with` block may have ended and counters have moved on, and the thread may be autograd's.
So their state is saved as a checkpoint begins, as torch saves the random generator's. torch has no
hook for that, which is why this file reaches into it.
"""

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch.autograd.function import BackwardCFunction, Function

from sparge_rocm._core import torch_internals
from sparge_rocm._core.util import warn_once

Resume = Callable[[], contextlib.AbstractContextManager[object]]
"""Brings back a saved state for the length of a block."""

_savers: list[Callable[[], list[Resume]]] = []
_thread = threading.local()


def preserve(save: Callable[[], list[Resume]]) -> None:
    """Call `save` whenever a checkpoint begins, and recompute within what it returns."""
    if not _savers:
        _watch_torchs_checkpoints()
    if save not in _savers:
        _savers.append(save)


def untrace_checkpoint(function: object) -> None:
    """If it is `checkpoint`, leave the graph: `torch.compile` would trace it with modes off."""
    if function is not torch.ops.higher_order.tag_activation_checkpoint:
        return
    if torch_internals.needs_one_graph():
        warn_once(
            "under fullgraph=True, attention inside a checkpoint is not redirected and runs dense; "
            "allow graph breaks, or compile the module inside the checkpoint"
        )
    else:
        torch_internals.break_graph()


def was_missed() -> bool:
    """Whether this is the recomputation of a checkpoint whose state was not saved."""
    return torch_internals.backward_pass() != -1 and not getattr(_thread, "resumed", False)


def in_function() -> bool:
    """Whether an autograd Function's `forward` is running, which turns forward-mode AD off."""
    return not (
        torch.compiler.is_compiling()
        or torch_internals.forward_ad_is_on()
        or torch.is_inference_mode_enabled()
    )


def watch_functions(attends: bool = True) -> None:
    """Take each running autograd Function for a checkpoint, as DeepSpeed's and Megatron's are.

    Nothing announces them, so call this before any use of the saved state. Unless the caller
    `attends`, only a Function that was given something to call counts.
    """
    if not in_function():
        return
    frame = inspect.currentframe()
    while frame is not None and frame.f_back is not None:
        if frame.f_back.f_code is Function.apply.__code__:
            _watch_function(frame, attends)
        frame = frame.f_back


def _watch_function(forward: FrameType, attends: bool) -> None:
    names, rest, _, values = inspect.getargvalues(forward)
    given = [*map(values.get, names), *values.get(rest or "", ())]
    if not attends and not any(map(callable, given)):
        return
    ctx: Any = next((x for x in given if isinstance(x, BackwardCFunction)), None)
    if ctx is None and attends:
        warn_once(
            f"{forward.f_code.co_name} in {forward.f_code.co_filename} takes no ctx, so if its "
            "backward recomputes attention, the gradients are wrong; use torch.utils.checkpoint"
        )
    elif ctx is not None and not {"apply", "_sparge_rocm_saved"} & vars(ctx).keys():
        node: Any = weakref.ref(ctx)  # a cycle would keep the saved tensors alive
        ctx.apply = _resuming(lambda *grads: BackwardCFunction.apply(node(), *grads))


def _watch_torchs_checkpoints() -> None:
    """As they begin, since a compiled module inside one cannot call `watch_functions`."""
    module: Any = torch.utils.checkpoint
    forward = module.CheckpointFunction.forward

    @functools.wraps(forward)
    def reentrant(ctx: Any, function: Callable[..., Any], *arguments: Any) -> Any:
        recompute, ctx._sparge_rocm_saved = _resuming(function), True
        outputs = forward(ctx, function, *arguments)
        ctx.run_function = recompute
        return outputs

    module.CheckpointFunction.forward = staticmethod(reentrant)
    if torch_internals.CHECKPOINT_FRAME is None:
        warn_once(
            f"in torch {torch.__version__}, gradient checkpoints need use_reentrant=True, or they "
            "recompute other attention than their forward pass ran"
        )
        return
    begin = torch_internals.CHECKPOINT_FRAME.__init__

    @functools.wraps(begin)
    def non_reentrant(frame: Any, recompute: Callable[..., Any], *more: Any, **named: Any) -> None:
        begin(frame, _resuming(recompute), *more, **named)

    torch_internals.CHECKPOINT_FRAME.__init__ = non_reentrant


def _resuming(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, in the state of this moment whenever it is called."""
    saved = [resume for save in _savers for resume in save()]

    def resumed(*arguments: Any) -> Any:
        with contextlib.ExitStack() as stack:
            stack.enter_context(setting(_thread, resumed=True))
            for resume in saved:
                stack.enter_context(resume())
            return function(*arguments)

    return resumed


@contextlib.contextmanager
def setting(holder: object, **values: object) -> Iterator[None]:
    """Set attributes for the length of a block."""
    attributes = vars(holder)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(before)
