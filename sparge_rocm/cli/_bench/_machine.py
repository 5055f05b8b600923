"""What every benchmark row says about where it was measured."""

import importlib
import platform

import torch


def describe_machine(device: torch.device) -> dict[str, str]:
    on_gpu = device.type == "cuda"
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return {
        "device": torch.cuda.get_device_name() if on_gpu else cpu,
        "torch": str(torch.__version__),
        "triton": importlib.import_module("triton").__version__ if on_gpu else "",
    }
