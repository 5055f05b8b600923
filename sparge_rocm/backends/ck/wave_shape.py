"""The choice between 32 x 32 and 16 x 16 MFMAs, which only a timing on the device can make.

The smaller ones take more cycles but may draw less power, and power limits an MI300X. The two sum
in different orders, so the choice is kept on disk, and results stay the same from run to run.
"""

import functools
import os
import re
import statistics

import torch

from sparge_rocm._core.device import device_milliseconds, require_no_capture
from sparge_rocm._core.options import UNBOUNDED
from sparge_rocm._core.problem import BlockProblem, Stages
from sparge_rocm.backends.ck import self_check
from sparge_rocm.backends.ck.device import device_of
from sparge_rocm.backends.ck.launch import Launches
from sparge_rocm.backends.ck.trials.block_fwd import BlockTrial
from sparge_rocm.codegen import _attention, _build, _cache

VARIABLE = "SPARGE_ROCM_MFMA"

_TIMED_SHAPE = (1, 38, 8192)  # batch, heads and tokens: 8 workgroups for each of 304 compute units
_KEPT = 0.4
_ROUNDS, _REPEATS = 5, 40  # long enough for the clock to follow the power
_LEAST_GAIN = 0.02  # any less is noise


def prefers_mfma16(problem: BlockProblem) -> bool:
    """The first call for an instance on a model of GPU takes a few seconds."""
    if problem.v is None or problem.q_to_kv is not None:
        return False
    if not _attention.has_mfma16(problem.head_dim, problem.options.quant):
        return False
    if size := os.environ.get(VARIABLE):
        if size not in ("16", "32"):
            raise ValueError(f"{VARIABLE}={size!r} must be 16, 32 or unset")
        wanted = size == "16"
    elif (name := _gpu_name(problem.q.device)) is None:
        return False
    else:
        device = device_of(problem.q.device)
        assert device is not None
        instance = _build.cache_key(Launches(problem, mfma16=True).attention_specs[0], device.arch)
        key = f"{instance}-{re.sub(r'[^A-Za-z0-9]+', '_', name)}.mfma"
        wanted = _cache.find_or_make(key, functools.partial(_faster_size, problem)) == b"16"
    if wanted and problem.options.backend == "auto":
        return not self_check.fault(BlockTrial.like(problem, mfma16=True), problem.q.device)
    return wanted


def _gpu_name(memory: torch.device) -> str | None:
    """None in the emulator, whose cycles say nothing about power."""
    return torch.cuda.get_device_name(memory) if memory.type == "cuda" else None


def _faster_size(problem: BlockProblem) -> bytes:
    require_no_capture(problem.q.device, "time its kernels")
    timed = _large_like(problem)
    q, runs = timed.q, []
    results = torch.empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)
    for launches in (Launches(timed), Launches(timed, mfma16=True)):
        workspace = q.new_empty(launches.workspace_bytes, dtype=torch.uint8)
        runs.append(functools.partial(launches.run, timed, results, workspace))
    rounds = [[device_milliseconds(run, _REPEATS) for run in runs] for _ in range(_ROUNDS)]
    ratio = statistics.median(with_16 / with_32 for with_32, with_16 in rounds)
    return b"16" if ratio < 1 - _LEAST_GAIN else b"32"


def _large_like(problem: BlockProblem) -> BlockProblem:
    """Noise that fills the GPU, for the same attention instance. Zeros would draw less power."""
    device, options = problem.q.device, problem.options
    generator = torch.Generator(device).manual_seed(0)
    size = (3, *_TIMED_SHAPE, problem.head_dim)
    q, k, v = torch.randn(size, generator=generator, device=device, dtype=problem.q.dtype)
    key_mask = q.new_ones(k.shape[0], k.shape[2], dtype=torch.bool) if problem.masked else None
    options = options._replace(
        left=UNBOUNDED,
        right=UNBOUNDED,
        scale=problem.head_dim**-0.5,
        fill=Stages.of(problem).fills,
        rule="topk",
        threshold=(_KEPT,),
        sim_threshold=(-1.0,),
        pv_threshold=options.pv_threshold[:1],
        dense_tokens=(),
    )
    return BlockProblem(q, k, v, key_mask, None, options)
