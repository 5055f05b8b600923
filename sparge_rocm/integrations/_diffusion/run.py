"""A patch on one transformer: how it is put on, taken off, copied and rewound."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from sparge_rocm._core.util import warn_once
from sparge_rocm.distributed._balance import Balance
from sparge_rocm.integrations import _masks, _recompute
from sparge_rocm.integrations._diffusion import backends, usp
from sparge_rocm.integrations._diffusion.families import Family, Locate, Spans, Text, uncompiled
from sparge_rocm.integrations._diffusion.site import Sequence, Site
from sparge_rocm.integrations._diffusion.stopwatch import Stopwatch
from sparge_rocm.integrations._layers import Layer
from sparge_rocm.integrations._reuse import Reuse
from sparge_rocm.integrations._schedule import Schedule
from sparge_rocm.integrations._sdpa import save_redirects
from sparge_rocm.integrations._steps import Signature

_ATTRIBUTE = "_sparge_rocm_patch"

_runs: "weakref.WeakSet[Run]" = weakref.WeakSet()
_rewinding = threading.RLock()  # autograd has a thread for each GPU


class Covered(NamedTuple):
    """One attention module's part of a patch."""

    name: str
    layer: Layer
    text: Text
    signature: Signature
    balance: Balance


class Run:
    """One patched transformer, and what its layers need to know of its current call."""

    installed = False
    stopwatch: Stopwatch | None = None

    def __new__(cls, *_: object) -> "Run":
        run = super().__new__(cls)
        _runs.add(run)  # here, since the copy of a model skips __init__
        return run

    def __init__(
        self,
        transformer: torch.nn.Module,
        family: Family,
        signature: Signature,
        schedule: Schedule,
        layers: list[tuple[Any, str, Layer, Text]],
    ) -> None:
        self._transformer, self._inner = transformer, uncompiled(transformer)
        self._signature, self.family, self.schedule = signature, family, schedule
        self.layers = [
            (module, Covered(name, layer, text, Signature.of(module), Balance()))
            for module, name, layer, text in layers
        ]
        texts = family.layers.values()
        self._locate: Locate | None = next((x for x in texts if callable(x)), None)
        self._masks = _masks.Masks()
        self.text: tuple[int, bool] | None = None  # its tokens, and whether a layer saw them
        self.spans: Spans | None = None
        self._request = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.installed:
            _catch_attention()

    def variant(self, layer: Callable[[Covered], Layer], stopwatch: Stopwatch) -> "Run":
        """One over the same modules, with other layers, whose attention is timed."""
        layers = [(module, x.name, layer(x), x.text) for module, x in self.layers]
        run = Run(self._transformer, self.family, self._signature, self.schedule, layers)
        run.stopwatch = stopwatch
        return run

    def install(self) -> None:
        _catch_attention()
        # Not a new `forward`: a pipeline that offloads puts the old one back after every run.
        self._hooks = [self._transformer.register_forward_pre_hook(self._begin, with_kwargs=True)]
        if self._inner is not self._transformer:
            hook = self._inner.register_forward_pre_hook(self._begin_uncompiled, with_kwargs=True)
            self._hooks.append(hook)
        setattr(self._inner, _ATTRIBUTE, self)
        for module, covered in self.layers:
            if not isinstance(module, _Redirected):
                module.__class__ = _redirected(module.__class__)
            module._sparge_rocm_layer = (covered, self)
        self.installed = True

    def remove(self) -> None:
        if not self.installed:
            return
        self.installed = False
        for hook in self._hooks:
            hook.remove()
        for module, _ in self.layers:
            del module._sparge_rocm_layer
            if type(module).__bases__[0] is _Redirected:  # or else FSDP, say, has built on it
                module.__class__ = type(module).__bases__[1]
        if run_of(self._inner) is self:
            delattr(self._inner, _ATTRIBUTE)
        if not any(run.installed for run in _runs):
            backends.unwrap()
            usp.unwrap()

    def _begin(self, _: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        _recompute.watch_functions()
        given = self._signature.bind(args, kwargs)
        tokens = _text_tokens(given)
        self.text = None if tokens is None else (tokens, False)
        if self._locate is not None:
            self.spans = self._locate(given)
        if self.schedule.counts:
            self.schedule.advance(self._signature, given, self.family.falls)
        if not torch.compiler.is_compiling():
            _catch_attention()
            self._masks.begin()
            if self._request != self.schedule.requests:
                self._request = self.schedule.requests
                for _module, covered in self.layers:
                    covered.balance.forget()

    def _begin_uncompiled(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        """For a call that passes the compiled wrapper by."""
        if not torch.compiler.is_compiling():
            self._begin(module, args, kwargs)

    def site(self, module: Any, covered: Covered, given: Mapping[str, Any]) -> Site:
        """For a call of one of its modules, with these arguments."""
        layer = covered.layer.dense() if self.schedule.dense else covered.layer
        if self.schedule.reuses:
            layer = layer._replace(reuse=Reuse(self.schedule, covered.name))
        processor = getattr(module, "processor", None)
        origin = type(processor).__module__.partition(".")[0]
        read = self._masks.padding
        if self.family.squares_padding and origin == "diffusers":
            read = _masks.of_square
        parallel = getattr(processor, "_parallel_config", None)
        sequence = self._sequence(
            covered, given, getattr(parallel, "context_parallel_config", None)
        )
        if usp.sequence_ranks() > 1:
            sequence = sequence._replace(heads=getattr(module, "heads", 0))
            if origin != "diffusers":
                self._require_own_share(covered, sequence)
        site = Site(layer, sequence, read, covered.balance)
        site.stopwatch = self.stopwatch
        return site

    def _require_own_share(self, covered: Covered, sequence: Sequence) -> None:
        """xDiT splits the text after the transformer has been given it, or not at all."""
        if isinstance(covered.text, tuple) and covered.text:
            raise NotImplementedError(
                f"text={list(covered.text)} cannot be found once xDiT has split the sequence; "
                'give text="first" or "last"'
            )
        if sequence.side is not None and self.text is not None and not self.text[1]:
            raise NotImplementedError(
                f"this rank's share of the text of {covered.name} is unknown under xDiT, since no "
                "patched layer has been given encoder_hidden_states; patch the joint layers too"
            )

    def _sequence(self, covered: Covered, given: Mapping[str, Any], parallel: Any) -> Sequence:
        states, text = next(iter(given.values()), None), covered.text
        states = given.get("hidden_states", states)
        batch = len(states) if isinstance(states, torch.Tensor) and states.dim() > 2 else 0
        if text is None:
            return Sequence(batch)
        if isinstance(text, tuple):
            if parallel is not None and text:
                raise NotImplementedError(
                    f"text={list(text)} cannot be found once context parallelism has split the "
                    'sequence; give text="first" or "last"'
                )
            return Sequence(batch, text)
        if not isinstance(text, str):
            if self.spans is None:
                raise ValueError(_unknown_text(covered.name, "the transformer has not been called"))
            return Sequence(batch, self.spans)
        if self.family.unpads:
            return Sequence(batch, side=text, image=states.shape[1])
        # Flux's single-stream blocks join the text to the image before they call attention.
        if (tokens := _text_tokens(given)) is not None:
            self.text = tokens, True
        if self.text is None:
            cause = "neither it nor the transformer got a tensor as encoder_hidden_states"
            raise ValueError(_unknown_text(covered.name, cause))
        tokens, is_local = self.text
        if parallel is not None and not is_local:
            tokens = len(range(parallel._ulysses_local_rank, tokens, parallel.ulysses_degree))
        return Sequence(batch, side=text, text=tokens, caches=self.family.caches)


def _catch_attention() -> None:
    backends.wrap()
    usp.wrap()


def run_of(transformer: torch.nn.Module) -> Run | None:
    return getattr(uncompiled(transformer), _ATTRIBUTE, None)


def _text_tokens(given: Mapping[str, Any]) -> int | None:
    text = given.get("encoder_hidden_states")
    return text.shape[-2] if isinstance(text, torch.Tensor) and text.dim() > 1 else None


def _unknown_text(name: str, cause: str) -> str:
    return f"the text of {name} cannot be found: {cause}. Give its place, as in text=[(0, 256)]."


_State = dict[Run, tuple[Any, Any, dict[str, Any]]]
"""Each patch that is on, with its text and its schedule's attributes."""


def _state() -> _State:
    runs = [run for run in _runs if run.installed]
    return {run: (run.text, run.spans, dict(vars(run.schedule))) for run in runs}


def _restore(state: _State) -> None:
    for run in _state().keys() - state.keys():
        run.remove()
    for run, (text, spans, schedule) in state.items():
        if not run.installed:
            run.install()
        run.text, run.spans = text, spans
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


def _new_redirected(kind: type) -> object:
    return object.__new__(_redirected(kind))


class _Redirected(torch.nn.Module):
    """Mixed into the class of an attention module.

    A wrapped processor would be lost to the next `set_attn_processor`. A new `forward` on each
    module makes the compiler compile each block anew, and it does not notice new hooks at all.
    """

    _sparge_rocm_layer: tuple[Covered, Run] | None = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The mixed class has no name by which pickle could find it."""
        reduced, bases = super().__reduce_ex__(max(protocol, 2)), type(self).__bases__
        return (_new_redirected, bases[1:], *reduced[2:]) if bases[0] is _Redirected else reduced

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._sparge_rocm_layer is None:
            return super().__call__(*args, **kwargs)
        covered, run = self._sparge_rocm_layer
        _recompute.watch_functions()
        if not torch.compiler.is_compiling() and _recompute.was_missed():
            warn_once(
                "a checkpoint that was not seen to begin is recomputing attention; its gradients "
                "are wrong if the patch or the denoising step has changed since the forward pass"
            )
        site = run.site(self, covered, covered.signature.bind(args, kwargs))
        with site:
            out = super().__call__(*args, **kwargs)
        if site.projected and not site.reached and not (run.family.skips or _skips_scores(self)):
            raise NotImplementedError(
                f"{covered.name} ran {type(getattr(self, 'processor', self)).__name__} without "
                "calling dispatch_attention_fn or scaled_dot_product_attention, so it cannot run "
                "sparse; use the model's default processor, leave the layer out, or unpatch it"
            )
        return out


def _skips_scores(module: torch.nn.Module) -> bool:
    """Whether diffusers' layer skip, as in perturbed guidance, answers its attention calls."""
    hooks = getattr(getattr(module, "_diffusers_hook", None), "hooks", {})
    return any(getattr(hook, "skip_attention_scores", False) for hook in hooks.values())
