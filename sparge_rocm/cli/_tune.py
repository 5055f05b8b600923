"""Time the kernels and dense attention on this GPU, and keep the outcome in the cache.

From then on, default calls of these kinds take the fastest kernel, and go sparse from the length at
which that pays here.
"""

import argparse
import itertools

import torch

from sparge_rocm._api.tune import tune
from sparge_rocm._core import tuning
from sparge_rocm._core.config import SpargeConfig
from sparge_rocm._core.machine import describe
from sparge_rocm._validate import parse
from sparge_rocm.cli._arguments import positive_integer

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = "(default: %(default)s)"
    parser.add_argument("--dtype", nargs="+", choices=_DTYPES, default=["bf16"], help=default)
    parser.add_argument("--head-dim", nargs="+", type=positive_integer, default=[128], help=default)
    masks = ["causal", "full"]
    parser.add_argument("--mask", nargs="+", choices=masks, default=masks, help=default)
    parser.add_argument(
        "--heads", type=positive_integer, default=32, help=f"of a batch on one GPU {default}"
    )


def run(args: argparse.Namespace) -> int:
    if not torch.cuda.is_available():
        raise RuntimeError("torch finds no GPU to time; `sparge-rocm doctor` may say why")
    device = torch.device("cuda", torch.cuda.current_device())
    print(describe(device))
    for dtype, head_dim, mask in itertools.product(args.dtype, args.head_dim, args.mask):
        q = torch.empty(1, args.heads, 1, head_dim, dtype=_DTYPES[dtype], device=device)
        config = SpargeConfig(min_tokens=0)
        problem = parse(q, q, q, is_causal=mask == "causal", config=config).problem
        choice, timings = tune(problem)
        print(f"\n{dtype}, head size {head_dim}, {mask}")
        for name, seconds in timings.kernels.items():
            print(f"  {name:24}{seconds * 1e3:8.3f} ms{'  chosen' * (name == choice.kernel)}")
        gains = ", ".join(f"{gain:.2f}x at {tokens}" for tokens, gain in timings.speedups.items())
        print(f"  over dense: {gains}\n  sparse from {choice.break_even} tokens")
    print(f"\nKept in {tuning.path_of(device, '').parent}")
    return 0
