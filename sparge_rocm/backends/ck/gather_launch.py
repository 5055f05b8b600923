"""Which gather instance a problem runs, in how many splits, and the call that queues it."""

from collections.abc import Sequence

import torch

from sparge_rocm import _C
from sparge_rocm._core.problem import GatherProblem, strides_of
from sparge_rocm._core.util import cdiv
from sparge_rocm._core.workspace import Buffer, spans_of, total_bytes
from sparge_rocm.backends.ck.device import Device, device_of
from sparge_rocm.backends.ck.limits import CACHE_NAMES, DTYPE_NAMES
from sparge_rocm.codegen._code_object import WAVE_SIZE
from sparge_rocm.codegen._gather import CHANNELS, TALL, Channels, CombineSpec, GatherSpec
from sparge_rocm.codegen._spec import KernelSpec

_NO_STRIDES = (0, 0, 0, 0)
_TILE_COSTS = {16: 0.75, 32: 1.0, TALL: 3.5}  # modelled cycles for a tile of so many rows
_WAVES_PER_UNIT = 8
_LEAST_SPLIT = 256  # keys; in a shorter split, starting and storing take a third of the cycles


def spec_of(problem: GatherProblem) -> GatherSpec | None:
    """The cheapest instance that has room for the problem's channels."""
    rows = problem.key_index.group_size * problem.group
    cache, form = CACHE_NAMES.get(problem.k.dtype, "none"), _cache_form(problem)
    for (head_dim, latent), channels in CHANNELS.items():
        if _fits(problem, channels) and (sizes := channels.choices(cache, form)):
            size = min(sizes, key=lambda size: cdiv(rows, size) * _TILE_COSTS[size])
            return GatherSpec(DTYPE_NAMES[problem.q.dtype], head_dim, size, latent, cache, form)
    return None


def _cache_form(problem: GatherProblem) -> str:
    if problem.scales_by_token:
        return "rows"
    return "none" if problem.k_pe is None or problem.k_pe.dtype == problem.k.dtype else "pe16"


def _score_dims(problem: GatherProblem, channels: Channels) -> tuple[int, int]:
    """Without a k_pe, the channels of k that the instance has no room for take its place."""
    dim = problem.k.shape[3]
    if problem.k_pe is not None:
        return dim, problem.k_pe.shape[3]
    return min(dim, channels.dim), max(dim - channels.dim, 0)


def _fits(problem: GatherProblem, channels: Channels) -> bool:
    (dim, pe_dim), value_dim = _score_dims(problem, channels), problem.v.shape[3]
    if channels.latent and not (problem.v_is_k and value_dim == channels.value_dim):
        return False
    return dim <= channels.dim and pe_dim <= channels.pe_dim and value_dim <= channels.value_dim


class GatherLaunches:
    """The kernels of all problems with one plan key. They are loaded by the first run."""

    def __init__(self, problem: GatherProblem) -> None:
        spec, device = spec_of(problem), device_of(problem.q.device)
        assert spec is not None and device is not None
        batch, groups, heads_k, _ = problem.index_shape
        self.spec = spec
        self._tile_rows = _tile_rows(problem, spec.rows)
        self._tiles = cdiv(problem.key_index.group_size * problem.group, self._tile_rows)
        waves = batch * groups * heads_k * self._tiles * spec.waves
        splits = problem.options.tile.num_splits or _splits(problem, device, waves)
        self.splits = min(splits, _C.MAX_SPLITS)
        self.threads = waves * self.splits * WAVE_SIZE

        buffers: dict[str, Buffer] = {}
        if self.splits > 1:
            rows = batch, self.splits, problem.q.shape[1], problem.covered
            buffers["outs"] = Buffer((*rows, problem.v.shape[3]), torch.float32)
            buffers["lses"] = Buffer(rows, torch.float32)
        self.workspace_bytes, self._spans = total_bytes(buffers), list(spans_of(buffers).values())
        self._lses_offset = self._spans[1].start if buffers else 0
        dim, pe_dim = _score_dims(problem, spec.channels)
        self._pe_offset = dim if pe_dim and problem.k_pe is None else 0
        self._loaded: tuple[Device, _C.GatherPlan] | None = None

    @property
    def specs(self) -> list[KernelSpec]:
        return [self.spec, CombineSpec(self.spec.dtype)] if self.splits > 1 else [self.spec]

    def run(
        self, problem: GatherProblem, results: Sequence[torch.Tensor], workspace: torch.Tensor
    ) -> None:
        if self._loaded is None:
            self._loaded = self._load(problem, results)
        device, plan = self._loaded
        q, k, v, q_pe, k_pe, index = problem[:6]
        if q_pe is None or k_pe is None:
            q_pe, k_pe = q, k
        (out, lse), partials, offset = results, workspace.data_ptr(), self._pe_offset
        seq_k, k_scale, v_scale = k.shape[2], problem.k_scale, problem.v_scale
        arguments = (
            (
                *(q.data_ptr(), k.data_ptr(), v.data_ptr()),
                *(q_pe.data_ptr() + offset * q.itemsize, k_pe.data_ptr() + offset * k.itemsize),
                0 if k_scale is None else k_scale.data_ptr(),
                0 if v_scale is None else v_scale.data_ptr(),
            ),
            [0 if table is None else table.data_ptr() for table in index[:5]],
            (out.data_ptr(), lse.data_ptr(), partials, partials + self._lses_offset),
            device.stream,
            seq_k,
            seq_k if index.diagonal is None else index.diagonal,
            *(k.stride(), v.stride(), k_pe.stride()),
            *(_NO_STRIDES if k_scale is None else k_scale.stride(), k_pe.shape[1] == 1),
        )
        device.launch(
            plan.launch,
            arguments,
            lambda: (
                (*problem[:5], k_scale, v_scale, *index[:5]),
                (*results, *map(workspace.__getitem__, self._spans)),
            ),
        )

    def _load(
        self, problem: GatherProblem, results: Sequence[torch.Tensor]
    ) -> tuple[Device, _C.GatherPlan]:
        device, (q, k, v, q_pe, k_pe, index) = device_of(problem.q.device), problem[:6]
        assert device is not None
        operands = q, k, v, q if q_pe is None else q_pe, k if k_pe is None else k_pe
        tensors = *operands, problem.k_scale, problem.v_scale, *map(problem.heads_first, results)
        strides = [(_NO_STRIDES if x is None else strides_of(x))[:3] for x in tensors]
        args = _C.GatherArgs(strides, problem.options.scale, problem.options.softcap)
        table = args.index
        args.batch, table.num_groups, args.heads_k, table.width = problem.index_shape
        table.batch_stride, table.group_stride, table.head_stride, _ = strides_of(
            index.indices.expand(problem.index_shape)
        )
        table.entry_bytes = index.indices.itemsize
        table.group_size, table.run_length = index.group_size, index.run_length
        args.group, args.seq_q, args.value_dim = problem.group, problem.covered, v.shape[3]
        args.dim, args.pe_dim = _score_dims(problem, self.spec.channels)
        args.tile_rows, args.tiles, args.splits = self._tile_rows, self._tiles, self.splits
        args.xcds = device.chip.xcds
        attend, combine, *_ = *device.kernels(self.specs), None
        assert attend is not None
        return device, _C.GatherPlan(args, attend, self.spec.waves * WAVE_SIZE, combine)


def _tile_rows(problem: GatherProblem, most: int) -> int:
    """A tile gathers what any of its queries sees, so it cuts none that has keys of its own."""
    if problem.key_index.query_bits is None or problem.group > most:
        return most
    return most // problem.group * problem.group


def _splits(problem: GatherProblem, device: Device, waves: int) -> int:
    """As many as the GPU can run at once."""
    index, (_, groups, _, entries) = problem.key_index, problem.index_shape
    if index.groups is not None and index.indices.dim() == 1:  # the groups' lists share one row
        entries //= groups
    room = device.chip.compute_units * _WAVES_PER_UNIT // waves
    return max(1, min(room, entries * index.run_length // _LEAST_SPLIT))
