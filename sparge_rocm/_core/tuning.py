"""What timings on a device have chosen for each kind of call. It is kept in the cache."""

import functools
import json
import re
from collections.abc import Hashable
from pathlib import Path
from typing import NamedTuple

import torch

from sparge_rocm._core.device import simulator_of
from sparge_rocm._core.machine import describe
from sparge_rocm._core.options import Options
from sparge_rocm._core.torch_internals import run_while_tracing
from sparge_rocm._core.util import warn_once
from sparge_rocm.codegen import _storage


class Choice(NamedTuple):
    kernel: str  # the fastest module of the kernel table's "block_fwd"
    break_even: int | None  # the side of the smallest square call that beats dense attention


def kind_of(dtype: torch.dtype, head_dim: int, options: Options) -> str:
    """Calls of one kind run the same kernels, whatever their lengths and thresholds."""
    parts = (
        f"{dtype}".removeprefix("torch."),
        f"d{head_dim}",
        "causal" if options.right == 0 else "full",
        f"{options.block_m}x{options.block_n}",
        options.predictor + "_fill" * options.fill,
        options.pipeline,
        f"skip_{options.pv_skip}",
        f"quant_{options.quant}",
    )
    return "-".join(parts)


def choices(device: torch.device) -> dict[str, Choice]:
    """By kind. A process reads them once."""
    simulator = simulator_of(device)
    return _read(device, None if simulator is None else simulator.arch)


@run_while_tracing
def break_evens(device: torch.device) -> tuple[tuple[str, int | None], ...]:
    return tuple((kind, choice.break_even) for kind, choice in choices(device).items())


def path_of(device: torch.device, kind: str) -> Path:
    return _directory(device) / f"{kind}.json"


def store(device: torch.device, kind: str, choice: Choice) -> None:
    _storage.write_atomically(path_of(device, kind), json.dumps(choice._asdict()).encode())


def forget() -> None:
    """The next look-up reads the cache again."""
    _read.cache_clear()


def _root() -> Path:
    return _storage.cache_dir() / "tuning"


def _directory(device: torch.device) -> Path:
    return _root() / re.sub(r"[^\w.+]+", "-", describe(device))


@functools.cache
def _read(device: torch.device, _emulated: Hashable) -> dict[str, Choice]:
    found = {}
    for path in _directory(device).glob("*.json"):
        try:
            kernel, side = choice = Choice(**json.loads(path.read_bytes()))
            if type(kernel) is not str or not (side is None or (type(side) is int and side > 0)):
                raise ValueError("it needs a kernel's name and a positive length")
            found[path.stem] = choice
        except (OSError, TypeError, ValueError) as error:
            warn_once(f"ignoring {path} ({error}); run `sparge-rocm tune` again")
    return found
