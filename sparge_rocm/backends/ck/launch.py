"""Which instances a problem runs, and the one call into the extension that queues them all."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from sparge_rocm import _C
from sparge_rocm._core.block_lut import BlockLut
from sparge_rocm._core.options import PV_SKIP_OFF
from sparge_rocm._core.problem import BlockProblem, Stages, strides_of
from sparge_rocm.backends.ck import prediction
from sparge_rocm.backends.ck.device import Device, device_of
from sparge_rocm.backends.ck.limits import DTYPE_NAMES
from sparge_rocm.backends.ck.placement import orders_rows
from sparge_rocm.codegen import _prediction
from sparge_rocm.codegen._attention import AttentionSpec, LutSpec
from sparge_rocm.codegen._spec import KernelSpec

_ABSENT = (0, 0, 0, 0)
_NO_LUT = (0,) * len(BlockLut._fields)


class HeadGroup(NamedTuple):
    """Query heads that share an attention kernel."""

    heads: tuple[int, ...] | None  # None means all
    spec: AttentionSpec | LutSpec


class Launches:
    """The kernels of all problems with one plan key. They are loaded by the first run."""

    def __init__(
        self, problem: BlockProblem, ordered: bool | None = None, mfma16: bool = False
    ) -> None:
        """`ordered` says whether to sort the rows by length. None means where that pays."""
        stages = Stages.of(problem)
        self._sizes = prediction.sizes_of(problem, stages)
        self._sizes.orders_rows = orders_rows(problem) if ordered is None else ordered
        self._stages = list(prediction.pre_passes(problem, stages))
        self._groups = [] if problem.v is None else _head_groups(problem, stages.fills, mfma16)
        self._loaded: tuple[Device, _C.Plan, list[torch.Tensor]] | None = None
        self.workspace_bytes = self._sizes.workspace_bytes()

    @property
    def specs(self) -> list[KernelSpec]:
        specs = [spec for _, spec in (*self._stages, *self._groups)]
        return [*specs, _prediction.RowOrderSpec()] if self._sizes.orders_rows else specs

    @property
    def attention_specs(self) -> list[AttentionSpec | LutSpec]:
        return [group.spec for group in self._groups]

    def run(
        self, problem: BlockProblem, results: Sequence[torch.Tensor], workspace: torch.Tensor
    ) -> None:
        """`results` are out and lse, or without a V the block mask."""
        if self._loaded is None:
            self._loaded = self._load(problem, results)
        device, plan, tables = self._loaded
        q, k, v, key_mask, block_mask = inputs = problem[:5]
        lut, outputs = problem.q_to_kv, () if v is None else results
        call = (
            q.data_ptr(),
            k.data_ptr(),
            0 if v is None else v.data_ptr(),
            0 if key_mask is None else key_mask.data_ptr(),
            0 if block_mask is None else block_mask.data_ptr(),
            *((0, 0) if v is None else map(torch.Tensor.data_ptr, outputs)),
            workspace.data_ptr(),
            device.stream,
            k.shape[2],
            problem.window,
            k.stride(),
            _ABSENT if v is None else v.stride(),
            0 if key_mask is None else key_mask.stride(0),
            _NO_LUT if lut is None else lut.addresses,
        )
        device.launch(
            plan.launch,
            call,
            lambda: (
                (*inputs, *(lut or ()), *tables),
                (*self.buffers(problem, workspace).values(), *outputs),
            ),
        )
        if v is None:
            results[0].copy_(self.kept_blocks(problem, workspace))

    def buffers(self, problem: BlockProblem, workspace: torch.Tensor) -> dict[str, torch.Tensor]:
        """The bytes of each buffer in the workspace, by its name in hip_csrc/host/workspace.hpp."""
        layout = self._sizes.workspace_layout(problem.k.shape[2])
        return {name: workspace[start:stop] for name, (start, stop) in layout.items()}

    def kept_blocks(self, problem: BlockProblem, workspace: torch.Tensor) -> torch.Tensor:
        """After `run`: a new bool [B, Hq, Nq, Nk] tensor."""
        start, stop = self._sizes.workspace_layout(problem.seq_k)["map"]
        return prediction.is_kept(workspace[start:stop].view(problem.map_shape))

    def _load(
        self, problem: BlockProblem, results: Sequence[torch.Tensor]
    ) -> tuple[Device, _C.Plan, list[torch.Tensor]]:
        """The device, the extension's plan, and the constant tables that it points to."""
        device, tables = device_of(problem.q.device), prediction.Tables(problem.q.device)
        assert device is not None
        kernels = iter(device.kernels(self.specs))
        stages = [(name, next(kernels)) for name, _ in self._stages]
        groups = [
            (next(kernels), tables.integers(heads), len(heads or range(problem.heads_q)))
            for heads, _ in self._groups
        ]
        out = None if problem.v is None else problem.heads_first(results[0])
        arguments = _arguments(problem, out, tables)
        arguments.xcds = device.chip.xcds
        plan = _C.Plan(self._sizes, arguments, stages, groups, next(kernels, None))
        return device, plan, tables.tensors


def _arguments(
    problem: BlockProblem, out: torch.Tensor | None, tables: prediction.Tables
) -> _C.Arguments:
    arguments = prediction.arguments_of(problem.options, problem.mean_query_scale, tables)
    for name, x in zip(
        ("q", "k", "v", "key_mask", "block_mask", "out"), (*problem[:5], out), strict=True
    ):
        setattr(arguments, name, _C.View(() if x is None else strides_of(x)))
    if problem.q_to_kv is not None:
        arguments.lut_strides = problem.q_to_kv.strides
    return arguments


def lut_spec(problem: BlockProblem) -> LutSpec:
    """For a problem whose `q_to_kv` has element masks. There may be no such instance."""
    lut, options = problem.q_to_kv, problem.options
    assert lut is not None
    return LutSpec(
        element_masks="bitmasks" if lut.boxes is None else "boxes",
        dtype=DTYPE_NAMES[problem.q.dtype],
        head_dim=problem.head_dim,
        block_m=options.block_m,
        block_n=options.block_n,
        softcap=options.softcap != 0,
    )


def _head_groups(problem: BlockProblem, fills: bool, mfma16: bool) -> list[HeadGroup]:
    """Heads that never skip run the plain instance, which does not pay for the vote."""
    if problem.q_to_kv is not None:
        return [HeadGroup(None, lut_spec(problem))]
    options = problem.options

    def spec(pv_skip: str) -> AttentionSpec:
        return AttentionSpec(
            pipeline=options.pipeline,
            dtype=DTYPE_NAMES[problem.q.dtype],
            head_dim=problem.head_dim,
            block_m=options.block_m,
            masked=problem.masked or options.quant != "none" or fills,
            pv_skip=pv_skip,
            quant=options.quant,
            fill=fills,
            mfma16=mfma16,
        )

    heads: dict[str, list[int]] = {}
    for head, threshold in enumerate(options.pv_threshold):
        heads.setdefault(options.pv_skip if threshold < PV_SKIP_OFF else "none", []).append(head)
    return [
        HeadGroup(tuple(members) if len(heads) > 1 else None, spec(mode))
        for mode, members in heads.items()
    ]
