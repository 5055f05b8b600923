"""Run a pipeline dense and sparse from one seed, for its user to judge the difference."""

import contextlib
import inspect
import io
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from sparge_rocm._calibration.config_file import FilePath
from sparge_rocm._core import checks
from sparge_rocm._core.files import write_files
from sparge_rocm.integrations._diffusion import frames as _frames
from sparge_rocm.integrations._diffusion.run import Covered, Run, run_of
from sparge_rocm.integrations._diffusion.stopwatch import Stopwatch
from sparge_rocm.integrations._layers import Layer, Layers
from sparge_rocm.integrations._log import Log
from sparge_rocm.integrations.diffusers import _transformers, patch
from sparge_rocm.integrations.xdit import _pipeline_of

if TYPE_CHECKING:
    from PIL import Image


class Generation(NamedTuple):
    """One timed call of the pipeline."""

    output: Any  # as it returned it
    frames: torch.Tensor  # [items, frames, channels, height, width], from 0 to 1
    seconds: float
    attention_seconds: float  # in the patched layers, with prediction but without projections


@dataclass(frozen=True, eq=False)
class Comparison:
    """What `compare` found. Print it for a summary.

    Attributes:
        psnr: Of all the sparse pixels against the dense ones, in dB. NaN on a rank to which the
            pipeline gives none.
        frame_psnr: Likewise for each frame of each item.
        densities: {layer: kept blocks over visible blocks}, as the mean of its calls. Dense ones
            are 1.
    """

    dense: Generation = field(repr=False)
    sparse: Generation = field(repr=False)
    psnr: float
    frame_psnr: list[list[float]] = field(repr=False)
    densities: dict[str, float] = field(repr=False)
    _inputs: tuple[FilePath, ...] = field(repr=False)

    def picture(self) -> "Image.Image":
        """Dense, sparse and their difference, for up to four frames that include the worst."""
        if not self.frame_psnr:
            raise ValueError("the pipeline gave this rank no frames; draw them on the last rank")
        return _frames.side_by_side(self.dense.frames, self.sparse.frames)

    def save_picture(self, path: FilePath) -> None:
        """Write `picture` in the format that the path's suffix names."""
        path = Path(path)
        for source in self._inputs:
            if path.exists() and os.path.exists(source) and path.samefile(source):
                raise ValueError(
                    f"path={str(path)!r} is the input {source}, which it would overwrite; "
                    "choose another name"
                )
        data = io.BytesIO()
        self.picture().save(data, _frames.picture_format(path))
        write_files({path: data.getvalue()})

    def __str__(self) -> str:
        width = max(map(len, ["layer", *self.densities]))
        lines = [f"{'layer':{width}}  density"]
        lines += [f"{name:{width}}  {kept:7.3f}" for name, kept in self.densities.items()]
        lines += [f"{'mean':{width}}  {statistics.fmean(self.densities.values()):7.3f}", ""]
        lines += [f"{'':10}{'dense':>11}{'sparse':>11}{'speed-up':>10}"]
        for name, dense, sparse in (
            ("attention", self.dense.attention_seconds, self.sparse.attention_seconds),
            ("pipeline", self.dense.seconds, self.sparse.seconds),
        ):
            lines += [f"{name:10}{dense:9.3f} s{sparse:9.3f} s{dense / sparse:9.2f}x"]
        if len(each := np.ravel(self.frame_psnr)):
            worst = f"; worst of {len(each)} frames {_frames.decibels(each.min())}"
            lines += ["", f"PSNR {_frames.decibels(self.psnr)}{worst if len(each) > 1 else ''}"]
        if min(self.densities.values()) == 1:
            lines += ["No block was dropped. A short sequence stays dense without topk or cdf."]
        return "\n".join(lines)


def compare(
    pipeline: Any, request: Mapping[str, Any], *, seed: int = 0, **settings: Any
) -> Comparison:
    """Call an image or video pipeline dense and sparse from one seed, and leave it as it was.

    It is called three times, without `torch.compile`. The first call measures the densities and
    builds the kernels, and is not timed. Under xDiT or diffusers' own parallelism, call this on
    every rank.

    Args:
        request: The pipeline's arguments, such as {"prompt": "A heron", "num_frames": 81}.
        seed: For its `generator`, and for PyTorch's global ones.
        settings: Those of `diffusers.patch`. Without any, a patched pipeline keeps its own.
    """
    pipeline = _pipeline_of(pipeline)
    _check(pipeline, request, seed, settings)
    earlier = [run for x in _transformers(pipeline).values() if (run := run_of(x))]
    runs = earlier if earlier and not settings else patch(pipeline, **settings)._runs
    log = Log(report=True, record=False)

    def generate(layer: Callable[[Covered], Layer], warms: bool = False) -> Generation:
        stopwatch = Stopwatch(warms)
        with contextlib.ExitStack() as stack:
            for run in runs:
                stack.enter_context(_installed(run.variant(layer, stopwatch)))
            output, seconds = _call(pipeline, request, seed)
        return Generation(output, _frames.frames_of(output), seconds, stopwatch.seconds())

    try:
        for run in runs:
            run.remove()
        generate(lambda x: x.layer._replace(name=x.name, log=log), warms=True)
        if not log.densities():
            raise ValueError(
                f"pipeline is a {type(pipeline).__name__} that ran none of its transformer's "
                "attention layers for this request"
            )
        dense = generate(lambda x: x.layer._replace(config=None, log=None))
        sparse = generate(lambda x: x.layer._replace(log=None))
    finally:
        for run in earlier:
            run.schedule.reset()
            run.install()
    if dense.frames.shape != sparse.frames.shape:
        raise ValueError(
            f"the pipeline gave frames of {tuple(dense.frames.shape)} and then of "
            f"{tuple(sparse.frames.shape)}; fix their size in request"
        )
    errors = _frames.squared_errors(dense.frames, sparse.frames)
    each = [[_frames.psnr(error) for error in item] for item in errors]
    inputs = tuple(_files([*request.values(), settings.get("configs")]))
    return Comparison(dense, sparse, _frames.psnr(errors.mean()), each, log.densities(), inputs)


def _check(pipeline: Any, request: object, seed: object, settings: Mapping[str, Any]) -> None:
    if isinstance(pipeline, torch.nn.Module) or not callable(pipeline):
        raise TypeError(
            f"pipeline is a {type(pipeline).__name__}; it must be the pipeline that makes the "
            "images or the video"
        )
    if not isinstance(request, Mapping):
        raise TypeError(
            f"request={request!r} must hold the pipeline's arguments, as in "
            '{"prompt": "A heron"}'
        )
    if not (checks.is_integer(seed) and 0 <= seed < 2**63):  # type: ignore[operator]
        raise ValueError(f"seed={seed!r} must be an integer from 0 to 2**63 - 1")
    if request.get("generator") is not None:
        raise ValueError("request has a generator, which one call would use up; pass seed= instead")
    if request.get("output_type") == "latent":
        raise ValueError('output_type="latent" gives no pixels; use "pil", "np" or "pt"')
    if settings.get("record", False) is not False:
        raise ValueError(f"record={settings['record']!r} would run dense; record with patch")
    theirs = inspect.signature(pipeline).parameters
    if misplaced := [name for name in settings if name in theirs and name not in _settings()]:
        raise TypeError(f"{misplaced[0]} is an argument of the pipeline; put it in request")


def _settings() -> set[str]:
    return {name for x in (patch, Layers) for name in inspect.signature(x).parameters}


@contextlib.contextmanager
def _installed(run: Run) -> Iterator[None]:
    run.schedule.reset()
    run.install()
    try:
        yield
    finally:
        run.remove()


def _call(pipeline: Any, request: Mapping[str, Any], seed: int) -> tuple[Any, float]:
    """Its output, and the seconds that it took."""
    arguments = _copied(dict(request))
    parameters = inspect.signature(pipeline).parameters
    if "generator" in parameters or any(x.kind is x.VAR_KEYWORD for x in parameters.values()):
        arguments["generator"] = torch.Generator().manual_seed(seed)
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus), torch.compiler.set_stance("force_eager"), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
            torch.cuda.synchronize()
        started = time.perf_counter()
        output = pipeline(**arguments)
        if gpus:
            torch.cuda.synchronize()
        return output, time.perf_counter() - started


def _copied(value: Any) -> Any:
    """Some pipelines change their arguments in place."""
    if type(value) is dict:
        return {name: _copied(x) for name, x in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if isinstance(value, torch.Tensor):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def _files(value: Any) -> Iterator[FilePath]:
    """Those that an argument names, or was opened from."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from _files(item)
    elif isinstance(path := getattr(value, "filename", value), str | os.PathLike):
        yield os.path.abspath(path)
