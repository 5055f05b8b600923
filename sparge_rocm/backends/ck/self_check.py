"""`auto` trusts an instance on a device only after it has passed a trial there.

On a real GPU the trial runs in a process of its own, and a pass is kept in the kernel cache.
"""

import functools
import hashlib

import torch

from sparge_rocm._core.device import require_no_capture
from sparge_rocm._core.isolation import ChildError, run_isolated
from sparge_rocm._core.machine import describe
from sparge_rocm.backends.ck.device import Device, device_of
from sparge_rocm.backends.ck.trials import Trial
from sparge_rocm.codegen import _build, _cache

_TIMEOUT_SECONDS = 300


class _Disagreement(Exception):
    """Raised, so that the cache keeps nothing."""


def fault(trial: Trial, memory: torch.device) -> str | None:
    """Why `auto` must not use the trial's kernels on this AMD GPU. Only the first call runs it."""
    device = device_of(memory)
    assert device is not None
    if trial not in device.verdicts:
        require_no_capture(device.memory, "check its kernels")
        with device.lock:
            if trial not in device.verdicts:
                device.verdicts[trial] = _verdict(trial, device)
    return device.verdicts[trial]


def _verdict(trial: Trial, device: Device) -> str | None:
    try:
        # Autocast would lower the precision of the reference, which may also need autograd.
        with torch.autocast("cpu", enabled=False), torch.inference_mode(False), torch.enable_grad():
            run = _run_apart if device.memory.type == "cuda" else _run_here
            found = run(trial, device)
    except torch.OutOfMemoryError:
        raise  # it says nothing about the kernels, so it must not become their verdict
    except (RuntimeError, OSError) as error:
        return "its kernels cannot be built or run: " + str(error).partition("\n")[0]
    if found is None:
        return None
    names = ", ".join(dict.fromkeys(spec.name for spec in trial.specs()))
    return (
        f"its kernels ({names}) disagree with the reference on this {device.arch}: {found}. "
        "Please run `sparge-rocm doctor --check` and attach its report to a bug"
    )


def _run_here(trial: Trial, device: Device) -> str | None:
    return trial.run(device.memory).fault


def _run_apart(trial: Trial, device: Device) -> str | None:
    def check() -> bytes:
        run = functools.partial(_run_on, trial, device.memory)
        if (found := run_isolated(run, _TIMEOUT_SECONDS)) is not None:
            raise _Disagreement(found)
        return b"passed"

    specs = trial.specs()
    _build.build_all(specs, device.arch)
    inputs = trial, describe(device.memory), [_build.cache_key(x, device.arch) for x in specs]
    try:
        _cache.find_or_make(
            f"{hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]}.check", check
        )
    except _Disagreement as found:
        return str(found)
    except ChildError as error:
        if error.raised == "OutOfMemoryError":
            raise torch.OutOfMemoryError(f"The self-check of CK's kernels: {error}") from None
        raise
    return None


def _run_on(trial: Trial, memory: torch.device) -> str | None:
    with torch.cuda.device(memory if memory.type == "cuda" else -1):
        return trial.run(memory).fault
