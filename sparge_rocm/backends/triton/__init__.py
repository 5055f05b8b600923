"""Triton kernels for AMD and NVIDIA GPUs. This module alone loads without Triton."""

import torch

from sparge_rocm._core.device import simulator_of


def is_native(device: torch.device) -> bool:
    """Whether `auto` considers this back end."""
    return device.type == "cuda" or simulator_of(device) is not None


def has_gluon_hopper(x: torch.Tensor) -> bool:
    """Gluon is experimental, and its interface changes with each Triton release."""
    import triton

    from sparge_rocm.backends.triton.device import find_device

    device = find_device(x)
    return device is not None and device.is_hopper and triton.__version__.startswith("3.6.")
