"""Which kernels a call needs, and in what order."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from sparge_rocm import _C
from sparge_rocm._call import PV_SKIP_OFF, Call
from sparge_rocm.backends.ck._support import DTYPE_NAMES
from sparge_rocm.codegen import _prediction
from sparge_rocm.codegen._attention import AttentionSpec
from sparge_rocm.codegen._spec import KernelSpec


class Stage(NamedTuple):
    """A kernel that runs before attention."""

    launch: Callable[[_C.Launcher, _C.Kernel], None]
    spec: KernelSpec


class HeadGroup(NamedTuple):
    """Query heads that share an attention kernel."""

    heads: tuple[int, ...] | None  # None means all
    spec: AttentionSpec


class Plan(NamedTuple):
    problem: _C.Problem
    stages: list[Stage]
    groups: list[HeadGroup]  # empty if the call only predicts

    @classmethod
    def of(cls, call: Call) -> "Plan":
        problem = problem_of(call)
        groups = [] if call.v is None else _head_groups(call, problem.fills)
        return cls(problem, list(_stages(problem, DTYPE_NAMES[call.q.dtype])), groups)

    @property
    def specs(self) -> list[KernelSpec]:
        return [stage.spec for stage in self.stages] + [group.spec for group in self.groups]


def problem_of(call: Call) -> _C.Problem:
    options, problem = call.options, _C.Problem()
    problem.batch, problem.heads_q, problem.seq_q, problem.head_dim = call.q.shape
    problem.heads_k, problem.seq_k, problem.block_m = call.heads_k, call.seq_k, options.block_m
    problem.has_key_mask = call.key_mask is not None
    problem.selects = call.keep is None and min(options.amount) < 1
    # The kernel tests the sign in fp32, where a negative threshold may have rounded to -0.
    problem.tests_similarity = problem.selects and max(options.sim_threshold) > -1e-37
    problem.probes = problem.selects and options.predictor == "probe"
    attends = call.v is not None
    problem.fills = attends and options.fill and (problem.selects or call.keep is not None)
    problem.lists_tiles = attends and options.pipeline == "vsa"
    problem.int8_qk = attends and options.quant != "none"
    problem.fp8_v = attends and options.quant == "int8_fp8"
    # Centring K moves all scores of a row alike, so selection alone does not need it.
    problem.centres_k = options.smooth_k and (problem.tests_similarity or problem.int8_qk)
    return problem


def _stages(problem: _C.Problem, dtype: str) -> Iterator[Stage]:
    launcher, head_dim = _C.Launcher, problem.head_dim
    k_stats = _prediction.KStatsSpec(dtype, head_dim, problem.int8_qk)
    v_stats = _prediction.VStatsSpec(dtype, head_dim)
    if problem.has_key_mask:
        yield Stage(launcher.key_bits, _prediction.KeyBitsSpec())
    if problem.centres_k:
        yield Stage(launcher.k_pool, k_stats)
        yield Stage(launcher.k_mean, _prediction.KMeanSpec(head_dim))
    if (problem.selects and not problem.probes) or problem.tests_similarity or problem.int8_qk:
        yield Stage(launcher.k_stats, k_stats)
    if problem.fp8_v:
        yield Stage(launcher.v_peaks, v_stats)
        yield Stage(launcher.v_scale, _prediction.VScaleSpec(head_dim))
        yield Stage(launcher.v_quantise, v_stats)
    if problem.fills:
        yield Stage(launcher.tilt, _prediction.TiltSpec(dtype, head_dim))
        yield Stage(launcher.groups, _prediction.GroupsSpec(dtype, head_dim))
        if problem.int8_qk:
            yield Stage(launcher.group_k_quantise, k_stats)
        if problem.fp8_v:
            yield Stage(launcher.group_v_quantise, v_stats)
    if problem.probes:
        yield Stage(launcher.probe, _prediction.ProbeSpec(dtype, head_dim))
    yield Stage(launcher.block_map, _prediction.BlockMapSpec(dtype, head_dim, problem.int8_qk))


def _head_groups(call: Call, fills: bool) -> list[HeadGroup]:
    """Heads that never skip run the plain instance, which does not pay for the vote."""
    options = call.options

    def spec(pv_skip: str) -> AttentionSpec:
        return AttentionSpec(
            pipeline=options.pipeline,
            dtype=DTYPE_NAMES[call.q.dtype],
            head_dim=call.head_dim,
            block_m=options.block_m,
            masked=call.masked or options.quant != "none" or fills,
            pv_skip=pv_skip,
            quant=options.quant,
            fill=fills,
        )

    heads: dict[str, list[int]] = {}
    for head, threshold in enumerate(options.pv_threshold):
        heads.setdefault(options.pv_skip if threshold < PV_SKIP_OFF else "none", []).append(head)
    return [
        HeadGroup(tuple(members) if len(heads) > 1 else None, spec(mode))
        for mode, members in heads.items()
    ]
