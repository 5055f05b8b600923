"""The stages ahead of attention and their arguments, for a call and for a ragged batch alike."""

from collections.abc import Iterator, Sequence

import torch

from sparge_rocm import _C
from sparge_rocm._core.device import constant_table, per_head
from sparge_rocm._core.options import Options
from sparge_rocm._core.problem import BlockProblem, Stages
from sparge_rocm.backends.ck.limits import DTYPE_NAMES
from sparge_rocm.codegen import _prediction
from sparge_rocm.codegen._spec import KernelSpec

_DROPPED, _FILLED = 0, 3  # of TileKind in hip_csrc/attention_args.hpp


class Tables:
    """Turns constants into addresses on the device, and remembers the tensors."""

    def __init__(self, device: torch.device) -> None:
        self.tensors: list[torch.Tensor] = []
        self._device = device

    def integers(self, values: tuple[int, ...] | None) -> int:
        return self._address(constant_table(values, torch.int32, self._device)) if values else 0

    def threshold(self, values: Sequence[float]) -> _C.Threshold:
        value = per_head(values, self._device)
        if isinstance(value, torch.Tensor):
            return _C.Threshold(table=self._address(value))
        return _C.Threshold(value=value)

    def _address(self, table: torch.Tensor) -> int:
        self.tensors.append(table)
        return table.data_ptr()


def sizes_of(problem: BlockProblem, stages: Stages) -> _C.Problem:
    """With the most keys that a problem of this plan can have."""
    sizes, options = _C.Problem(), problem.options
    sizes.batch, sizes.heads_q, sizes.seq_q, sizes.head_dim = problem.q.shape
    sizes.heads_k, sizes.seq_k = problem.heads_k, problem.blocks_k * options.block_n
    sizes.block_m, sizes.block_n = options.block_m, options.block_n
    sizes.given_lut = given = problem.q_to_kv is not None
    sizes.has_key_mask = problem.key_mask is not None and not given
    sizes.builds_lut = problem.v is not None and options.pipeline == "vsa" and not given
    sizes.tilts = tilts(problem, stages)
    for name, needed in stages._asdict().items():
        setattr(sizes, name, needed)
    return sizes


def arguments_of(options: Options, mean_query_scale: float, tables: Tables) -> _C.Arguments:
    """All but the views."""
    arguments = _C.Arguments()
    arguments.scale, arguments.mean_query_scale = options.scale, mean_query_scale
    arguments.softcap = options.softcap
    arguments.causal = options.right == 0
    arguments.rule = getattr(_C.Rule, options.rule)
    arguments.attention_sink = options.attention_sink
    arguments.keep_diagonal = options.keep_diagonal
    arguments.round_up = options.round_up
    arguments.exact_rows = options.exact_rows
    arguments.least_kept = options.least_kept
    arguments.threshold = tables.threshold(options.threshold)
    arguments.sim_threshold = tables.threshold(options.sim_threshold)
    arguments.pv_threshold = tables.threshold(options.pv_threshold)
    arguments.dense_tokens = tables.integers(options.dense_tokens)
    arguments.dense_spans = len(options.dense_tokens) // 2
    return arguments


def pre_passes(
    problem: BlockProblem, stages: Stages, cache: str | None = None
) -> Iterator[tuple[str, KernelSpec]]:
    """In order, by their names in hip_csrc/host/plan.hpp. A ragged batch names its cache."""
    if problem.q_to_kv is not None:
        return
    dtype, head_dim, options = DTYPE_NAMES[problem.q.dtype], problem.head_dim, problem.options
    ragged = cache is not None
    k_stats = _prediction.KStatsSpec(dtype, head_dim, stages.int8_qk, ragged=ragged)
    v_stats = _prediction.VStatsSpec(dtype, head_dim)
    if problem.key_mask is not None:
        yield "key_bits", _prediction.KeyBitsSpec()
    if stages.centres_k:
        yield "k_pool", k_stats
        yield "k_mean", _prediction.KMeanSpec(head_dim, ragged=ragged)
    if (stages.selects and not stages.probes) or stages.tests_similarity or stages.int8_qk:
        yield "k_stats", k_stats
    if stages.fp8_v:
        yield "v_amax", v_stats
        yield "v_scale", _prediction.VScaleSpec(head_dim)
        yield "v_quantise", v_stats
    if tilts(problem, stages):
        yield "mean_query", _prediction.TiltSpec(dtype, head_dim, ragged=ragged)
    if stages.fills:
        yield "groups", _prediction.GroupsSpec(dtype, head_dim, ragged=ragged)
        if stages.int8_qk:
            yield "group_k_quantise", k_stats
        if stages.fp8_v:
            yield "group_v_quantise", v_stats
    if stages.probes:
        choices = options.block_n, cache or "none", options.softcap != 0
        yield "probe", _prediction.ProbeSpec(dtype, head_dim, *choices, ragged=ragged)
    yield "block_map", _prediction.BlockMapSpec(dtype, head_dim, stages.int8_qk, ragged=ragged)


def is_kept(kinds: torch.Tensor) -> torch.Tensor:
    """For entries of the workspace's map."""
    return (kinds != _DROPPED) & (kinds != _FILLED)


def tilts(problem: BlockProblem, stages: Stages) -> bool:
    """Whether a mean query is needed, to weight the keys of a group or for their spread."""
    return stages.fills and (problem.mean_query_scale != 0 or stages.surveys or stages.spreads)
