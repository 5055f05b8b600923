"""The CK-tile kernels, for AMD's gfx942 and gfx950. Each is built when a call first needs it."""

import torch

from sparge_rocm._core.device import simulator_of


def is_native(device: torch.device) -> bool:
    """Whether `auto` considers this back end."""
    return bool(torch.version.hip) if device.type == "cuda" else simulator_of(device) is not None
