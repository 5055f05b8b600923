"""Which request, denoising step and guidance branch a call of a transformer belongs to."""

import inspect
from collections.abc import Mapping, Sized
from typing import Any, NamedTuple

import torch

from sparge_rocm._core.util import cdiv

_TIMESTEPS = ("timestep", "timesteps", "t", "sigma", "time")
_PROMPTS = ("encoder_hidden_states", "cap_feats", "context", "prompt_embeds")


class Signature(NamedTuple):
    """The parameters of a model's `forward`."""

    names: tuple[str, ...]
    timestep: str | None

    @classmethod
    def of(cls, model: torch.nn.Module, timestep: str | None = None) -> "Signature":
        """A subclass that only passes `*args` on has its base's."""
        names: tuple[str, ...] = ()
        for kind in type(model).__mro__:
            if not names and "forward" in vars(kind):
                parameters = list(inspect.signature(vars(kind)["forward"]).parameters.values())
                variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
                names = tuple(x.name for x in parameters[1:] if x.kind not in variadic)
        if timestep is not None and timestep not in names:
            raise ValueError(
                f"timestep={timestep!r} must name an argument of {type(model).__name__}.forward: "
                f"one of {', '.join(names)}"
            )
        return cls(names, timestep or next((x for x in _TIMESTEPS if x in names), None))

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self.names, args, strict=False)), **kwargs}


class Sampler(NamedTuple):
    """What a diffusers pipeline and its scheduler tell of the request."""

    timesteps: object  # a new tensor for each request
    done: int  # the steps that it has taken, or 0 if it does not count them
    current: object  # a new one for each step, or None
    steps: int
    running: bool  # or else the user's own loop is calling, and may not use the scheduler

    @classmethod
    def find(cls, patched: object = None) -> "Sampler | None":
        """That of the pipeline that is calling, since several may share one transformer."""
        frame = inspect.currentframe()
        while frame is not None:
            if frame.f_code.co_name == "__call__":
                for name in {"self", "components"}.intersection(frame.f_code.co_varnames[:2]):
                    if found := cls._of(frame.f_locals.get(name), running=True):
                        return found
            frame = frame.f_back
        return cls._of(patched, running=False)

    @classmethod
    def _of(cls, pipeline: object, running: bool) -> "Sampler | None":
        attributes = getattr(pipeline, "__dict__", {})
        wrapped = getattr(attributes.get("module"), "__dict__", {})  # as by xDiT's pipelines
        scheduler = attributes.get("scheduler", wrapped.get("scheduler"))
        timesteps = getattr(scheduler, "timesteps", None)
        if not isinstance(timesteps, Sized):
            return None
        index = getattr(scheduler, "step_index", None)
        if not running and index == len(timesteps):
            return None  # it is left over from a request that has ended
        if not running and vars(scheduler).get("num_inference_steps") is None:
            return None  # it has never been set up
        begin, order = getattr(scheduler, "begin_index", 0) or 0, getattr(scheduler, "order", 1)
        calls = (running and attributes.get("_num_timesteps")) or len(timesteps) - begin
        if order != 1:  # its counters move with each of a step's calls
            return cls(timesteps, 0, None, cdiv(calls, order), running)
        done = 0 if index is None else index - begin
        return cls(timesteps, done, attributes.get("_current_timestep"), calls, running)


class Reading(NamedTuple):
    """What a call shows of itself."""

    highest: float  # of its timesteps; conditioning frames have their own
    lowest: float
    prompt: tuple[float, ...]  # a checksum for each batch item
    shape: tuple[int, ...]  # of one item's latents
    sampler: Sampler | None

    @classmethod
    def of(
        cls, signature: Signature, arguments: Mapping[str, Any], sampler: Sampler | None
    ) -> "Reading":
        """Waits for the device, once."""
        name = signature.timestep or _TIMESTEPS[0]
        if (given := arguments.get(name)) is None:
            raise ValueError(
                f"the schedule counts steps by the model's argument {name!r}, which this call "
                "lacks; name the right one as timestep="
            )
        prompts = _tensors([arguments.get(name) for name in _PROMPTS])
        timesteps = torch.as_tensor(given).detach().flatten()
        sums = [_checksums(x) for x in prompts]
        values = [timesteps.max()[None], timesteps.min()[None], *sums]
        device = values[-1].device
        highest, lowest, *prompt = torch.cat([x.to(device).double() for x in values]).tolist()
        first = arguments.get(signature.names[0]) if signature.names else None
        shape = next((tuple(x.shape[1:]) for x in _tensors(first)), ())
        return cls(highest, lowest, tuple(prompt), shape, sampler)


class Position(NamedTuple):
    """Where in its request a call is."""

    reading: Reading
    step: int
    prompts: tuple[tuple[float, ...], ...]  # of this step's calls so far
    direction: int = 0  # of the timesteps, once they have moved
    steady: bool = True  # whether the prompt is one that lasts for more than a step

    @classmethod
    def first(cls, reading: Reading) -> "Position":
        return cls(reading, 0, (reading.prompt,))

    @property
    def branch(self) -> tuple[tuple[float, ...], int]:
        """Tells the calls of a step apart, and is the same for like calls of other steps."""
        return self.reading.prompt, self.prompts.count(self.reading.prompt)

    @property
    def begins_request(self) -> bool:
        return self.step == 0 and len(self.prompts) == 1

    def after(self, now: Reading, falls: bool, steps: int | None) -> "Position":
        """Of the next call. `falls` and the request's `steps` are what is known beforehand."""
        last, anew = self.reading, Position.first(now)
        change = now.highest - last.highest
        if not falls:
            change = change or now.lowest - last.lowest
        direction, ticks, guesses = (change > 0) - (change < 0), False, True
        sampler, before = now.sampler, last.sampler
        if sampler is not None and before is not None:
            if sampler.timesteps is not before.timesteps or sampler.done < before.done:
                return anew
            # Timesteps may round to the same in bf16, and frames may each have their own.
            ticks = sampler.done > before.done or sampler.current is not before.current
            if sampler.running:
                steps, guesses = sampler.steps, False
        elif sampler is not before:
            return anew
        if guesses and now.shape != last.shape:
            return anew
        if not direction and not ticks:
            return self._replace(reading=now, prompts=(*self.prompts[-63:], now.prompt))
        if self.step + 1 == steps or (direction * (self.direction or -falls) < 0 and not ticks):
            return anew
        items = set(now.prompt)  # batched guidance may begin or end within a request
        known = any(items <= set(x) or items >= set(x) for x in self.prompts)
        if guesses and self.steady and not known:
            return anew._replace(steady=False)  # or else a prompt for each step would never count
        return Position(now, self.step + 1, (now.prompt,), direction or self.direction, known)


def _checksums(prompts: torch.Tensor) -> torch.Tensor:
    """In integers, whose sum does not depend on how the device orders it."""
    items = prompts.detach().flatten(1) if prompts.dim() > 2 else prompts.detach().reshape(1, -1)
    return items.float().contiguous().view(torch.int32).sum(1)


def _tensors(value: object) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [x for item in value for x in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []
