"""Time the kernels that could serve a kind of call, and then the best of them against SDPA."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import torch

from sparge_rocm._api import dense
from sparge_rocm._core import tuning
from sparge_rocm._core.config import DEFAULT_LEAST_KEYS
from sparge_rocm._core.device import require_no_capture, simulator_of
from sparge_rocm._core.options import UNBOUNDED, Options
from sparge_rocm._core.problem import BlockProblem
from sparge_rocm._core.regrouping import within_blocks
from sparge_rocm._core.tuning import Choice
from sparge_rocm._ops import block
from sparge_rocm._validate.attn import REGROUP_FROM
from sparge_rocm._validate.settings import gains_by_regrouping
from sparge_rocm.backends import dispatch
from sparge_rocm.codegen._turns import taking_turns

_Name = TypeVar("_Name")

_KEPT = 0.4  # about what the default keeps of a real model's layer
_KERNEL_TOKENS = 16384
_LENGTHS = (4096, 6144, 8192, 12288, 16384, 24576, 32768)
_NEVER = 65536  # the break-even if no timed length gains
_MOST_HEADS = 64
_LEAST_GAIN = 0.02  # any less is noise
_ROUNDS, _ROUND_SECONDS = 5, 0.05  # long enough for the clock to follow the power
_PATIENCE_SECONDS = 900


class Timings(NamedTuple):
    kernels: dict[str, float]  # seconds a call
    speedups: dict[int, float]  # over dense attention, by length


def tune_once(problem: BlockProblem) -> None:
    """The ranks of a node take turns, and so all get the first one's choice."""
    q = problem.q
    kind = tuning.kind_of(q.dtype, problem.head_dim, problem.options)
    if kind in tuning.choices(q.device):
        return
    with taking_turns(tuning.path_of(q.device, kind), _PATIENCE_SECONDS):
        _start_afresh()
        if kind not in tuning.choices(q.device):
            tune(problem)


def tune(problem: BlockProblem) -> tuple[Choice, Timings]:
    """Only the problem's kind and heads count: it is timed on noise, at a fixed density."""
    q = problem.q
    require_no_capture(q.device, "time its kernels")
    kind = tuning.kind_of(q.dtype, problem.head_dim, problem.options)
    with torch.no_grad(), torch.cuda.device_of(q):
        kernels = _time_kernels(_like(problem, _KERNEL_TOKENS, _KEPT))
        usual, fastest = next(iter(kernels)), min(kernels, key=kernels.__getitem__)
        kernel = fastest if kernels[fastest] < (1 - _LEAST_GAIN) * kernels[usual] else usual
        # In this process alone, since another would take half a choice for a whole one.
        tuning.choices(q.device)[kind] = Choice(kernel, None)
        dispatch.plan_slot.cache_clear()
        try:
            speedups = _time_lengths(problem)
        finally:
            _start_afresh()
    choice = Choice(kernel, _break_even(speedups))
    tuning.store(q.device, kind, choice)
    _start_afresh()
    return choice, Timings(kernels, speedups)


def _start_afresh() -> None:
    """Later calls follow what the cache now holds."""
    tuning.forget()
    dispatch.plan_slot.cache_clear()


def _time_kernels(problem: BlockProblem) -> dict[str, float]:
    if problem.options.regroup:  # they differ only in what runs between the copies
        problem = problem._replace(options=within_blocks(problem.options))
    results = torch.empty_like(problem.q), problem.q.new_empty(problem.q.shape[:3]).float()
    runs = {
        name: functools.partial(dispatch.run, "block_fwd", problem, results, plan=plan)
        for name, plan in dispatch.candidates(problem).items()
    }
    return _seconds(runs, problem.q.device)


def _time_lengths(problem: BlockProblem) -> dict[int, float]:
    """Until two in a row gain."""
    speedups: dict[int, float] = {}
    for tokens in _LENGTHS:
        timed = _like(problem, tokens, max(_KEPT, min(DEFAULT_LEAST_KEYS / tokens, 0.9)))
        runs: dict[str, Callable[[], object]] = {
            "dense": functools.partial(dense.plain_sdpa, timed),
            "sparse": functools.partial(block.attn, timed),
        }
        seconds = _seconds(runs, problem.q.device)
        speedups[tokens] = seconds["dense"] / seconds["sparse"]
        if len(speedups) > 1 and min(list(speedups.values())[-2:]) > 1 + _LEAST_GAIN:
            break
    return speedups


def _break_even(speedups: Mapping[int, float]) -> int:
    """The first length from which all gain."""
    side = _NEVER
    for tokens, speedup in reversed(list(speedups.items())):
        if speedup <= 1 + _LEAST_GAIN:
            break
        side = tokens
    return side


def _like(problem: BlockProblem, tokens: int, kept: float) -> BlockProblem:
    """Noise, since zeros would draw less power."""
    q, group = problem.q, problem.heads_q // problem.heads_k
    heads_k = max(1, min(problem.batch * problem.heads_k, _MOST_HEADS // group))
    generator = torch.Generator(q.device).manual_seed(0)
    q, k, v = (
        q.new_empty(1, heads, tokens, problem.head_dim).normal_(generator=generator)
        for heads in (heads_k * group, heads_k, heads_k)
    )
    options = _at_density(problem.options, kept)._replace(scale=problem.head_dim**-0.5)
    regroup = tokens >= REGROUP_FROM and gains_by_regrouping(options, problem.head_dim)
    return BlockProblem(q, k, v, None, None, options._replace(regroup=regroup))


def _at_density(options: Options, kept: float) -> Options:
    return options._replace(
        backend="auto",
        left=UNBOUNDED,
        right=0 if options.right == 0 else UNBOUNDED,
        rule="topk",
        threshold=(kept,),
        round_up=False,
        least_kept=1,
        sim_threshold=(-1.0,),
        pv_threshold=(min(options.pv_threshold),),
        dense_tokens=(),
    )


def _seconds(
    runs: Mapping[_Name, Callable[[], object]], device: torch.device
) -> dict[_Name, float]:
    """The median of alternating rounds, by the wall clock: a short call may wait for the host."""
    if simulator_of(device) is not None:
        raise RuntimeError("An emulated GPU has no time to measure; tune on a real one")

    def clock(run: Callable[[], object], repeats: int) -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / repeats

    for run in runs.values():
        run()  # it compiles
    repeats = {name: 1 + int(_ROUND_SECONDS / clock(run, 1)) for name, run in runs.items()}
    rounds = [
        {name: clock(run, repeats[name]) for name, run in runs.items()} for _ in range(_ROUNDS)
    ]
    return {name: statistics.median(each[name] for each in rounds) for name in runs}
