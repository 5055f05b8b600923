"""Measure the video chart's errors and speed-ups on a GPU, and write video_gpu.csv.

usage: python plots/video_gpu.py QKV_FILE

Every fourth head of the file is used, four times over, so that the call has the layer's size.
"""

import functools
import sys
from pathlib import Path

import torch
from _models import Layer, Row, dense, write
from _video_curve import configs, errors_at
from accuracy_measure import attend, predict

from sparge_rocm import SpargeConfig
from sparge_rocm._core.util import relative_l1
from sparge_rocm.cli import _qkv
from sparge_rocm.cli._timing import alternate

TOPKS = (0.1, 0.2, 0.3, 0.5)
HEADS, USED_HEADS = 16, 4


def speedups(layer: Layer, methods: dict[str, SpargeConfig]) -> dict[str, float]:
    q, k, v = (x.repeat(1, HEADS // USED_HEADS, 1, 1) for x in layer[1:4])
    whole = layer._replace(q=q, k=k, v=v)
    calls = {name: functools.partial(attend, whole, config) for name, config in methods.items()}
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
        times = alternate({"dense": functools.partial(dense, whole), **calls}, layer.q.device)
    return {name: times["dense"] / times[name] for name in methods}


def main() -> None:
    saved = _qkv.load(Path(sys.argv[1]))
    step = saved["q"].shape[1] // USED_HEADS
    q, k, v = (
        x[:, ::step].to("cuda", torch.bfloat16) for x in (saved["q"], saved["k"], saved["v"])
    )
    layer, default, device = Layer(0, q, k, v, False), SpargeConfig(), torch.cuda.get_device_name()
    rows: list[Row] = []
    for topk in TOPKS:
        errors = errors_at(layer, topk)
        for method, speedup in speedups(layer, configs(topk)).items():
            figures = {"density": errors["density"], "l1": errors[method], "speedup": speedup}
            rows.append({"method": method, "topk": topk, **figures, "device": device})
    figures = {
        "density": predict(layer, default).density,
        "l1": relative_l1(attend(layer, default), dense(layer)),
        "speedup": speedups(layer, {"default": default})["default"],
    }
    write("video_gpu", [*rows, {"method": "default", "topk": "", **figures, "device": device}])


if __name__ == "__main__":
    main()
