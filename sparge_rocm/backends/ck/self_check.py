"""`auto` trusts an instance on a device only after it has passed a trial there."""

import torch

from sparge_rocm._core.device import require_no_capture
from sparge_rocm.backends.ck.device import Device, device_of
from sparge_rocm.backends.ck.trials import Trial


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
            found = trial.run(device.memory).fault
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
