"""What a check or a timing on a device depends on, besides the kernels."""

import platform

import torch

from sparge_rocm._core.device import simulator_of
from sparge_rocm._version import __version__


def describe(device: torch.device) -> str:
    """The model of the device, and the software. It is the same for the GPUs of one node."""
    if (simulator := simulator_of(device)) is not None:
        name = f"emulated {simulator.arch}"
    elif device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        name = f"{properties.name} with {properties.multi_processor_count} units"
    else:
        name = f"{platform.machine()} {device.type}"
    return f"{name}, torch {torch.__version__}, sparge-rocm {__version__}"
