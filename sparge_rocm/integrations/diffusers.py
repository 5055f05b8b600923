"""Sparse attention for diffusers' Wan, HunyuanVideo, Flux and CogVideoX transformers.

sparge_rocm.integrations.diffusers.patch(pipeline, dense_steps=10)
"""

import contextlib
import functools
import inspect
import math
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from sparge_rocm._core import checks
from sparge_rocm._core.util import warn_once
from sparge_rocm.integrations import _recompute
from sparge_rocm.integrations._layers import Layer, Layers
from sparge_rocm.integrations._sdpa import Call, Redirect, save_redirects

__all__ = ["Patch", "patch", "unpatch"]

_ATTRIBUTE = "_sparge_rocm_patch"

_runs: "weakref.WeakSet[_Run]" = weakref.WeakSet()
_rewinding = threading.RLock()  # autograd has a thread for each GPU


class _Family(NamedTuple):
    layers: str  # matches the paths of the modules that attend over the image or video
    text: str | None  # where their sequence holds the text


_JOINT = r"(single_)?transformer_blocks\.\d+\.attn"
_FAMILIES = {
    "WanTransformer3DModel": _Family(r"blocks\.\d+\.attn1", None),
    "HunyuanVideoTransformer3DModel": _Family(_JOINT, "last"),
    "FluxTransformer2DModel": _Family(_JOINT, "first"),
    "CogVideoXTransformer3DModel": _Family(r"transformer_blocks\.\d+\.attn1", "first"),
}


class Patch(Layers):
    """`Layers` that can be taken off again, by `remove` or at the end of a `with` block."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._runs: list[_Run] = []

    def remove(self) -> None:
        for run in self._runs:
            run.remove()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def patch(model: Any, *, dense_steps: int = 0, **settings: Any) -> Patch:
    """Run a transformer's attention over its image or video sparse, in place of any earlier patch.

    Text tokens, cross-attention and token refiners stay dense.

    Args:
        model: A transformer, or a pipeline, whose `transformer` and `transformer_2` are patched.
        dense_steps: The first steps of every run stay dense. Steps are told apart by their falling
            timesteps, so the calls of classifier-free guidance count as one.
        settings: The arguments of `Layers`. Layers go by their paths, as in "blocks.3.attn1" or
            "blocks.3", or by their numbers in running order.
    """
    if not checks.is_integer(dense_steps) or dense_steps < 0:
        raise ValueError(f"dense_steps={dense_steps!r} must be a number of steps, 0 or more")
    handle, schedule = Patch(**settings), _Schedule(dense_steps)
    transformers = _transformers(model)
    modules = {prefix: _attention_modules(x, prefix) for prefix, x in transformers.items()}
    names = [name for found in modules.values() for name in found]
    handle._require(names, max(map(len, modules.values())))

    unpatch(model)
    for prefix, transformer in transformers.items():
        layers = [
            (module, name, handle._layer(name, number))
            for number, (name, module) in enumerate(modules[prefix].items())
        ]
        run = _Run(transformer, schedule, layers)
        handle._runs.append(run)
        run.install()
    return handle


def unpatch(model: Any) -> None:
    """Take off the patch that a transformer or a pipeline has, if any."""
    for transformer in _transformers(model).values():
        if run := getattr(_uncompiled(transformer), _ATTRIBUTE, None):
            run.remove()


class _Schedule:
    """Counts denoising steps. A timestep above the last one starts a new run."""

    def __init__(self, dense_steps: int) -> None:
        self.dense_steps = dense_steps
        self.dense = dense_steps > 0
        self._step, self._timestep = 0, -math.inf

    @torch.compiler.disable(  # type: ignore[untyped-decorator]
        reason="dense_steps reads the timestep on the host. With fullgraph=True, compile the "
        "blocks, or pass what torch.compile returns to patch."
    )
    def advance(self, timesteps: torch.Tensor | float) -> None:
        timesteps = torch.as_tensor(timesteps, dtype=torch.float64, device="cpu")
        timestep = float(timesteps.max())  # conditioning frames may have 0
        self._step = 0 if timestep > self._timestep else self._step + (timestep < self._timestep)
        self._timestep = timestep
        self.dense = self._step < self.dense_steps


class _Run:
    """One patched transformer, and what its layers need to know of its current call."""

    installed = False

    def __new__(cls, *_: object) -> "_Run":
        run = super().__new__(cls)
        _runs.add(run)  # here, since the copy of a model skips __init__
        return run

    def __init__(
        self,
        transformer: torch.nn.Module,
        schedule: _Schedule,
        layers: list[tuple[Any, str, Layer]],
    ) -> None:
        self._transformer = transformer
        self._inner = _uncompiled(transformer)
        self.text_side = _family(self._inner).text
        self.text_tokens = 0
        self.schedule = schedule
        self._layers = layers
        self._parameters = list(inspect.signature(type(self._inner).forward).parameters)[1:]

    def install(self) -> None:
        # Not a new `forward`: a pipeline that offloads puts the old one back after every run.
        self._hook = self._transformer.register_forward_pre_hook(self.begin, with_kwargs=True)
        setattr(self._inner, _ATTRIBUTE, self)
        for module, name, layer in self._layers:
            if not isinstance(module, _Redirected):
                module.__class__ = _redirected(module.__class__)
            module._sparge_rocm_layer = (name, layer, self)
        self.installed = True

    def remove(self) -> None:
        if not self.installed:
            return
        self.installed = False
        self._hook.remove()
        for module, _, _ in self._layers:
            del module._sparge_rocm_layer
            if type(module).__bases__[0] is _Redirected:  # or else FSDP, say, has built on it
                module.__class__ = type(module).__bases__[1]
        if getattr(self._inner, _ATTRIBUTE, None) is self:
            delattr(self._inner, _ATTRIBUTE)

    def begin(self, _: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        _recompute.watch_functions()
        given = {**dict(zip(self._parameters, args, strict=False)), **kwargs}
        if self.text_side is not None and given.get("encoder_hidden_states") is not None:
            self.text_tokens = given["encoder_hidden_states"].shape[1]
        if self.schedule.dense_steps and given.get("timestep") is not None:
            self.schedule.advance(given["timestep"])


_State = dict[_Run, tuple[int, dict[str, Any]]]
"""Each patch that is on, with its text's length and its schedule's attributes."""


def _state() -> _State:
    runs = [run for run in _runs if run.installed]
    return {run: (run.text_tokens, dict(vars(run.schedule))) for run in runs}


def _restore(state: _State) -> None:
    for run in _state().keys() - state.keys():
        run.remove()
    for run, (text_tokens, schedule) in state.items():
        if not run.installed:
            run.install()
        run.text_tokens = text_tokens
        vars(run.schedule).update(schedule)


@contextlib.contextmanager
def _rewound(earlier: _State) -> Iterator[None]:
    """A checkpoint's recomputation gets its own step and patches, and counts as no step."""
    with _rewinding if _runs else contextlib.nullcontext():
        later = _state()
        _restore(earlier)
        try:
            yield
        finally:
            _restore(later)


# Before any patch, so that a forward pass that ran without one is recomputed without one.
_recompute.preserve(lambda: [functools.partial(_rewound, _state())])
_recompute.preserve(save_redirects)


@functools.cache
def _redirected(kind: type) -> type:
    return type(kind.__name__, (_Redirected, kind), {})


class _Redirected(torch.nn.Module):
    """Mixed into the class of an attention module.

    A wrapped processor would be lost to the next `set_attn_processor`. A new `forward` on each
    module makes the compiler compile each block anew, and it does not notice new hooks at all.
    """

    _sparge_rocm_layer: tuple[str, Layer, _Run] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._sparge_rocm_layer is None:
            return super().__call__(*args, **kwargs)
        name, layer, run = self._sparge_rocm_layer
        _recompute.watch_functions()
        if not torch.compiler.is_compiling() and _recompute.was_missed():
            warn_once(
                "a checkpoint that was not seen to begin is recomputing attention; its gradients "
                "are wrong if the patch or the denoising step has changed since the forward pass"
            )
        if run.schedule.dense:
            layer = layer.dense()
        if run.text_side is not None:
            if getattr(self.processor, "_parallel_config", None) is not None:
                raise NotImplementedError(
                    "context parallelism scatters the text tokens, which must stay dense; "
                    "run this model without enable_parallelism, or unpatch it"
                )
            # Flux's single-stream blocks join the text to the image before they call attention.
            if (text := kwargs.get("encoder_hidden_states")) is not None:
                run.text_tokens = text.shape[1]
            if tokens := run.text_tokens:
                first = run.text_side == "first"
                layer = layer._replace(text=(0, tokens) if first else (-tokens, None))
        mode = _FirstCall(layer)
        with mode:
            out = super().__call__(*args, **kwargs)
        if mode.projected and not mode.attended:
            raise NotImplementedError(
                f"{name} ran {type(self.processor).__name__} without calling "
                "scaled_dot_product_attention, so it cannot run sparse; use the model's default "
                'processor and set_attention_backend("native"), or unpatch it'
            )
        return out


class _FirstCall(Redirect):
    """Any later call is an adapter's cross-attention."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.attended = False
        self.projected = False  # stays False if one of diffusers' caches skips the layer
        self._layer = layer

    def layer_for(self, call: Call) -> Layer:
        if self.attended or call.query.shape[-2] != call.key.shape[-2]:
            return self._layer._replace(config=None, log=None)
        self.attended = True
        return self._layer

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.nn.functional.linear:
            self.projected = True
        return super().__torch_function__(func, types, args, kwargs)


def _transformers(model: Any) -> dict[str, torch.nn.Module]:
    """By the prefix of their layers' names."""
    if isinstance(model, torch.nn.Module):
        return {"": model}
    slots = {"": "transformer", "transformer_2.": "transformer_2"}
    found = {prefix: getattr(model, slot, None) for prefix, slot in slots.items()}
    transformers = {prefix: x for prefix, x in found.items() if isinstance(x, torch.nn.Module)}
    if not transformers:
        raise TypeError(
            f"model is a {type(model).__name__}; it must be a transformer, or a pipeline that has "
            "one. sparge_rocm.integrations.redirect_sdpa serves other models."
        )
    return transformers


def _uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    return getattr(module, "_orig_mod", module)


def _family(transformer: torch.nn.Module) -> _Family:
    for kind in type(transformer).__mro__:
        if kind.__name__ in _FAMILIES:
            return _FAMILIES[kind.__name__]
    raise NotImplementedError(
        f"model is a {type(transformer).__name__}; patch knows {', '.join(_FAMILIES)}. "
        "sparge_rocm.integrations.redirect_sdpa serves other models."
    )


def _attention_modules(transformer: torch.nn.Module, prefix: str) -> dict[str, torch.nn.Module]:
    inner = _uncompiled(transformer)
    pattern = re.compile(_family(inner).layers)
    paths = ((path.replace("._orig_mod", ""), x) for path, x in inner.named_modules())
    found = {prefix + path: module for path, module in paths if pattern.fullmatch(path)}
    if not found:
        raise NotImplementedError(
            f"model is a {type(inner).__name__} without modules named {pattern.pattern}; patch it "
            "before wrapping its blocks"
        )
    return found
