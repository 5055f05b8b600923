"""Sparse attention for the image and video transformers of diffusers.

sparge_rocm.integrations.diffusers.patch(pipeline, dense_steps=0.2)
"""

from typing import Any

import torch

from sparge_rocm.integrations._diffusion.families import attention_modules, family_of, uncompiled
from sparge_rocm.integrations._diffusion.run import Run, run_of
from sparge_rocm.integrations._schedule import Schedule
from sparge_rocm.integrations._scheduled import Scheduled
from sparge_rocm.integrations._steps import Signature

__all__ = ["Patch", "patch", "reset", "unpatch"]


class Patch(Scheduled):
    """`Layers` that can be taken off again, by `remove` or at the end of a `with` block."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._runs: list[Run] = []

    def remove(self) -> None:
        for run in self._runs:
            run.remove()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _modules(self) -> dict[str, torch.nn.Module]:
        return {covered.name: module for run in self._runs for module, covered in run.layers}


def patch(
    model: Any,
    *,
    dense_steps: float = 0,
    dense_last_steps: float = 0,
    num_steps: int | None = None,
    reuse_patterns: int = 0,
    reuse_orders: int = 0,
    layers: Any = None,
    text: Any = "auto",
    timestep: str | None = None,
    **settings: Any,
) -> Patch:
    """Run a transformer's attention over its image or video sparse, in place of any earlier patch.

    Text and audio tokens stay exact. Cross-attention, refiners and all else that stays dense run
    on the attention back end that diffusers was told to use.

    Args:
        model: A transformer, or a pipeline, all of whose transformers are patched.
        dense_steps: The first steps of every request stay dense: an int counts them, and a float
            is their share, rounded up. The calls of classifier-free guidance are one step.
        dense_last_steps: Likewise the last steps.
        num_steps: The steps of a request, if there is no pipeline to tell.
        reuse_patterns: Use each predicted pattern, with its regrouping, for so many more steps.
        reuse_orders: Use each regrouping for so many more steps, whenever a pattern is predicted.
        layers: The paths of the self-attention modules, for a class that is not known: one such as
            "blocks.*.attn", several, or {path: text}. Compiled regular expressions work too.
        text: Where their sequence has the text: "first" or "last" for as many tokens as
            `encoder_hidden_states` has, (start, stop) spans, or None if it has none.
        timestep: The argument of the transformer that holds it, if it has an unusual name.
        settings: The arguments of `Layers`. Layers go by their paths, as in "blocks.3.attn1" or
            "blocks.3", or by their numbers.
    """
    handle = Patch(**settings)
    schedule = Schedule(dense_steps, dense_last_steps, num_steps, reuse_patterns, reuse_orders)
    handle._schedule = schedule
    transformers = _transformers(model)
    schedule.follow(model)
    for prefix, transformer in transformers.items():
        inner = uncompiled(transformer)
        family, signature = family_of(inner, layers, text), Signature.of(inner, timestep)
        schedule.require_timestep(signature, inner)
        modules = enumerate(attention_modules(inner, family).items())
        covered = [
            (module, prefix + path, handle._layer(prefix + path, number), place)
            for number, (path, (module, place)) in modules
        ]
        handle._runs.append(Run(transformer, family, signature, schedule, covered))
    handle._require(handle._modules(), max(len(run.layers) for run in handle._runs))

    unpatch(model)
    for run in handle._runs:
        run.install()
    return handle


def unpatch(model: Any) -> None:
    """Take off the patch that a transformer or a pipeline has, if any."""
    for transformer in _transformers(model).values():
        if run := run_of(transformer):
            run.remove()


def reset(model: Any) -> None:
    """As `Patch.reset`, for the patch that a transformer or a pipeline has, if any."""
    for transformer in _transformers(model).values():
        if run := run_of(transformer):
            run.schedule.reset()


def _transformers(model: Any) -> dict[str, torch.nn.Module]:
    """By the prefix of their layers' names."""
    if isinstance(model, torch.nn.Module):
        return {"": model}
    transformers: dict[str, torch.nn.Module] = {}
    for slot in ("transformer", "transformer_2", "transformer_ref"):
        found = getattr(model, slot, None)
        if isinstance(found, torch.nn.Module) and found not in transformers.values():
            transformers["" if slot == "transformer" else f"{slot}."] = found
    if not transformers:
        raise TypeError(
            f"model is a {type(model).__name__}; it must be a transformer, or a pipeline that has "
            "one. sparge_rocm.integrations.redirect_sdpa serves other models."
        )
    return transformers
