"""The mode of `redirect_sdpa`, which names each call after the module that makes it."""

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from sparge_rocm._core import causal_bias
from sparge_rocm._core.torch_internals import SET_GRAD_ENABLED, backward_pass
from sparge_rocm._core.util import warn_once
from sparge_rocm.integrations import _recompute, _sdpa
from sparge_rocm.integrations._diffusion.families import known_family, modules_by_path, uncompiled
from sparge_rocm.integrations._layers import Layer, Layers
from sparge_rocm.integrations._masks import Masks
from sparge_rocm.integrations._reuse import Reuse
from sparge_rocm.integrations._scheduled import Scheduled
from sparge_rocm.integrations._sdpa import Call, Redirect
from sparge_rocm.integrations._steps import Signature

_SDPA = F.scaled_dot_product_attention


class Named(Redirect):
    def __init__(
        self, layers: Scheduled, model: torch.nn.Module | None, timestep: str | None
    ) -> None:
        super().__init__()
        self._model, self._schedule, self._masks = model, layers._schedule, Masks()
        if model is not None and (self._schedule.counts or timestep is not None):
            inner = uncompiled(model)
            self._signature, family = Signature.of(inner, timestep), known_family(inner)
            self._falls = family is not None and family.falls
            self._schedule.require_timestep(self._signature, inner)
        self.needs_names = bool(layers._named) or layers._log is not None or self._schedule.reuses
        self.reached = False
        self.seen: dict[str, None] = {}
        self._layers = layers
        self._unnamed = layers._layer("")
        self._modules = _by_path(model, layers) if model is not None and self.needs_names else {}
        self._follows = False
        self._thread = threading.local()
        self._thread.backward_pass = backward_pass()
        self._thread.running = [["", 0]]  # the path of each running module, and its calls so far

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._model is not None and not isinstance(self._model, torch.jit.ScriptModule):
                hook = self._model.register_forward_pre_hook(self._begin, with_kwargs=True)
                stack.enter_context(hook)
            for path, module in self._modules.items():
                stack.enter_context(module.register_forward_pre_hook(self._entering(path)))
                stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            with _recompute.setting(self, _follows=True):
                yield

    def save(self) -> _recompute.Resume:
        if self._strayed():
            return contextlib.nullcontext
        running = copy.deepcopy(getattr(self._thread, "running", []))
        return functools.partial(self._resumed, running, dict(vars(self._schedule)))

    @contextlib.contextmanager
    def _resumed(self, running: list[list[Any]], schedule: dict[str, Any]) -> Iterator[None]:
        mode = self
        with contextlib.ExitStack() as stack:
            if not self._follows:  # the block has ended, and its hooks are gone
                mode = copy.copy(self)
                mode._thread = threading.local()
                stack.enter_context(mode.following())
            state = {"running": copy.deepcopy(running), "backward_pass": backward_pass()}
            stack.enter_context(_recompute.setting(self._schedule, **schedule))
            with _recompute.setting(mode._thread, **state), mode:
                yield

    def _strayed(self) -> bool:
        """Whether the mode was carried into a backward pass, where it knows nothing of a call."""
        return getattr(self._thread, "backward_pass", -1) != backward_pass()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():
            _recompute.untrace_checkpoint(func)
        elif func is _SDPA or func is SET_GRAD_ENABLED:
            if self._strayed():
                return func(*args, **(kwargs or {}))
            if _recompute.in_function():
                with self:  # a mode is off the stack while it runs
                    _recompute.watch_functions(attends=func is _SDPA)
        return super().__torch_function__(func, types, args, kwargs)

    def sdpa(self, call: Call) -> torch.Tensor:
        out = _sdpa.sparse(call, self._layer_for(call), self._masks.padding)
        return _sdpa.exact(call) if out is None else out

    def _layer_for(self, call: Call) -> Layer:
        self.reached = True
        layer, is_configured = self._unnamed, False
        if self.needs_names:
            path, count = innermost = self._thread.running[-1]
            innermost[1] = count + 1
            name = (f"{path}:{count}" if count else path) if path else str(count)
            self.seen[name] = None
            layer = self._layers._layer(name)
            is_configured = name in self._layers._named or path in self._layers._named
            if self._schedule.reuses:
                layer = layer._replace(reuse=Reuse(self._schedule, name))
        if self._schedule.dense:
            return layer.dense()
        q, k = call.query, call.key
        if q.is_nested or min(q.dim(), k.dim()) < 2:
            return layer
        if q.shape[-2] == 1:
            warn_once("single queries run dense")
            return layer.dense()
        if not call.is_causal and k.shape[-2] < q.shape[-2]:
            warn_once("cross-attention runs dense")
            return layer.dense()
        continues = call.is_causal or causal_bias.is_causal_bias(call.attn_mask)
        if k.shape[-2] > q.shape[-2] and not (continues or is_configured):
            warn_once(
                "cross-attention runs dense; if a layer's further keys are a cache, give its "
                "path in configs="
            )
            return layer.dense()
        return layer

    def _begin(self, _: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not hasattr(self._thread, "running"):  # another thread is calling the model
            return
        if self._schedule.counts:
            _recompute.watch_functions()
            given = self._signature.bind(args, kwargs)
            self._schedule.advance(self._signature, given, self._falls)
        if not torch.compiler.is_compiling():
            self._masks.begin()

    def _entering(self, path: str) -> Callable[..., None]:
        def enter(*_: object) -> None:
            if hasattr(self._thread, "running"):
                _recompute.watch_functions(attends=False)
                self._thread.running.append([path, 0])

        return enter

    def _leave(self, *_: object) -> None:
        if len(getattr(self._thread, "running", ())) > 1:
            self._thread.running.pop()


def _by_path(model: torch.nn.Module, layers: Layers) -> dict[str, torch.nn.Module]:
    found = modules_by_path(model).items()
    paths = {path: x for path, x in found if not isinstance(x, torch.jit.ScriptModule)}
    paths[type(uncompiled(model)).__name__] = uncompiled(model)
    modules = {key.partition(":")[0] for key in layers._named}
    if unknown := sorted(modules - paths.keys()):
        raise ValueError(
            f"configs or dense_layers name {unknown}, which are not modules of the model; use "
            "paths from model.named_modules(), or leave the model out to number the calls"
        )
    return paths
