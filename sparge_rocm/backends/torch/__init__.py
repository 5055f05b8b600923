"""Plain PyTorch: any device, float dtype and head size. It gathers the kept blocks only.

It allocates temporaries and reads the block counts on the host, so a graph cannot capture it.
"""

import torch


def is_native(device: torch.device) -> bool:
    """Whether `auto` considers this back end."""
    return True
