"""Which instances a ragged batch runs, and the one call into the extension that queues them all."""

from collections.abc import Sequence

import torch

from sparge_rocm import _C
from sparge_rocm._core.problem import BlockProblem, Stages, strides_of
from sparge_rocm._core.varlen import VarlenProblem
from sparge_rocm.backends.ck import placement, prediction
from sparge_rocm.backends.ck.device import Device, device_of
from sparge_rocm.backends.ck.limits import CACHE_NAMES, DTYPE_NAMES
from sparge_rocm.codegen._attention import CACHES, VarlenCombineSpec, VarlenSpec
from sparge_rocm.codegen._prediction import RaggedRowOrderSpec, ScheduleSpec
from sparge_rocm.codegen._spec import KernelSpec


class VarlenLaunches:
    """The kernels of all batches with one plan key. They are loaded by the first run."""

    def __init__(self, problem: VarlenProblem, ordered: bool | None = None) -> None:
        """`ordered` says whether to sort the rows by length. None means where that pays."""
        longest, cache = longest_call(problem), CACHE_NAMES.get(problem.k.dtype, "none")
        stages = Stages.of(longest)
        self.sizes = sizes = _sizes(problem, prediction.sizes_of(longest, stages), cache)
        if ordered is None:
            ordered = stages.selects and placement.is_crowded(
                problem.q.device, sizes.workgroups(), longest.seq_k
            )
        sizes.orders_rows = ordered
        self.workspace_bytes = sizes.workspace_bytes()

        dtype, capped = DTYPE_NAMES[problem.q.dtype], problem.options.softcap != 0
        self._mean_query_scale = longest.mean_query_scale
        self._pre_passes = list(
            prediction.pre_passes(longest, stages, cache) if stages.selects else ()
        )
        self._attend = VarlenSpec(dtype, problem.head_dim, cache, capped)
        self._row_order = RaggedRowOrderSpec() if ordered else None
        splits = sizes.most_splits() > 1
        self._combine = VarlenCombineSpec(dtype, problem.v.shape[-1]) if splits else None
        self._loaded: tuple[Device, _C.VarlenPlan, list[torch.Tensor]] | None = None

    @property
    def specs(self) -> list[KernelSpec]:
        """In the order of their launches."""
        pre_passes = (spec for _, spec in self._pre_passes)
        specs = ScheduleSpec(), *pre_passes, self._row_order, self._attend, self._combine
        return [spec for spec in specs if spec is not None]

    def run(
        self, problem: VarlenProblem, results: Sequence[torch.Tensor], workspace: torch.Tensor
    ) -> None:
        out, lse = results
        if self._loaded is None:
            self._loaded = self._load(problem, out)
        device, plan, tables = self._loaded
        inputs = problem[:9]
        call = (
            [0 if x is None else x.data_ptr() for x in inputs],
            out.data_ptr(),
            lse.data_ptr(),
            workspace.data_ptr(),
            device.stream,
            problem.max_seq_k,
        )
        device.launch(
            plan.launch,
            call,
            lambda: ((*inputs, *tables), (*self.buffers(workspace).values(), out, lse)),
        )

    def buffers(self, workspace: torch.Tensor) -> dict[str, torch.Tensor]:
        """The bytes of each buffer in the workspace, by its name in hip_csrc/host/varlen.hpp."""
        layout = self.sizes.workspace_layout()
        return {name: workspace[start:stop] for name, (start, stop) in layout.items()}

    def kept_blocks(
        self, workspace: torch.Tensor, shapes: Sequence[tuple[int, int]]
    ) -> list[torch.Tensor]:
        """After `run`, given each long request's Nq and Nk: its bool [Hq, Nq, Nk] block mask."""
        longest, start, masks = self.sizes.longest, 0, []
        for rows, columns in shapes:
            kinds = self.buffers(workspace)["map"][start:][: longest.heads_q * rows * columns]
            masks.append(prediction.is_kept(kinds).view(-1, rows, columns))
            start += longest.heads_q * rows * longest.seq_k // longest.block_n
        return masks

    def _load(
        self, problem: VarlenProblem, out: torch.Tensor
    ) -> tuple[Device, _C.VarlenPlan, list[torch.Tensor]]:
        """The device, the extension's plan, and the constant tables that it points to."""
        device, tables = device_of(problem.q.device), prediction.Tables(problem.q.device)
        assert device is not None
        arguments = prediction.arguments_of(problem.options, self._mean_query_scale, tables)
        arguments.xcds = device.chip.xcds
        for name, x in zip(("q", "k", "v", "out"), (*problem[:3], out), strict=True):
            *page, token, head, _ = strides_of(x)
            setattr(arguments, name, _C.View((*(page or [0]), head, token)))
        specs = self.specs
        kernels = dict(zip(specs, device.kernels(specs), strict=True))
        plan = _C.VarlenPlan(
            self.sizes,
            arguments,
            [(name, kernels[spec]) for name, spec in self._pre_passes],
            kernels[ScheduleSpec()],
            kernels[self._attend],
            kernels[self._row_order] if self._row_order else None,
            kernels[self._combine] if self._combine else None,
        )
        return device, plan, tables.tensors


def longest_call(problem: VarlenProblem) -> BlockProblem:
    """The long requests as a call in which each has the most tokens. Only the shapes are real."""
    q, count = problem.q, problem.long_requests
    options = problem.options._replace(pipeline="vsa")
    queries, keys = (
        q.as_strided((count, heads, tokens, problem.head_dim), (0, 0, 0, 0))
        for heads, tokens in (
            (problem.heads_q, problem.max_seq_q),
            (problem.heads_k, problem.blocks_k * options.block_n),
        )
    )
    return BlockProblem(
        queries, keys, keys, None, None, options if count else options._replace(threshold=(1.0,))
    )


def _sizes(problem: VarlenProblem, longest: _C.Problem, cache: str) -> _C.VarlenProblem:
    sizes, table = _C.VarlenProblem(), problem.block_table
    longest.ragged_blocks_q = problem.long_blocks_q
    sizes.longest = longest
    if longest.batch:  # or its numbers may not fit
        sizes.break_even = _C.BreakEven(*problem.break_even)
    sizes.batch, sizes.tokens, sizes.blocks_q = problem.batch, problem.tokens, problem.blocks_q
    sizes.left, sizes.right = problem.options.left, problem.options.right
    sizes.cache_format = CACHES.index(cache)
    if table is None:
        sizes.packed_keys = problem.k.shape[0]
    else:
        sizes.pages, sizes.page_size = problem.k.shape[:2]
        sizes.table_stride = table.stride(0)
    if problem.k_scale is not None and problem.v_scale is not None:
        sizes.scale_strides = (*strides_of(problem.k_scale), *strides_of(problem.v_scale))
    return sizes
