"""`auto` trusts an instance on a device only after it has agreed with the reference there."""

import torch

from sparge_rocm._call import Call
from sparge_rocm.backends._constants import require_no_capture
from sparge_rocm.backends.ck._device import Device, device_of
from sparge_rocm.backends.ck._trial import Trial


def refusal(call: Call) -> str | None:
    """For a call that CK supports. Only the first of its kind on a device does any work."""
    device, trial = device_of(call.q.device), Trial.like(call)
    assert device is not None
    if trial not in device.verdicts:
        require_no_capture(device.memory, "check its kernels")
        with device.lock:
            if trial not in device.verdicts:
                device.verdicts[trial] = _verdict(trial, device)
    return device.verdicts[trial]


def _verdict(trial: Trial, device: Device) -> str | None:
    try:
        # Autocast would lower the precision of the reference.
        with torch.autocast("cpu", enabled=False):
            fault = trial.run(device.memory).fault
    except torch.OutOfMemoryError:
        raise  # it says nothing about the kernels, so it must not become their verdict
    except (RuntimeError, OSError) as error:
        return "its kernels cannot be built or run: " + str(error).partition("\n")[0]
    if fault is None:
        return None
    names = ", ".join(dict.fromkeys(spec.name for spec in trial.specs()))
    return (
        f"its kernels ({names}) disagree with the reference on this {device.arch}: {fault}. "
        "Please run `sparge-rocm doctor --check` and attach its report to a bug"
    )
