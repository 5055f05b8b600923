"""Which instances a backward pass runs, its workspace, and the one call that queues them."""

from collections.abc import Sequence

import torch

from sparge_rocm import _C
from sparge_rocm._core.problem import BlockProblem, strides_of
from sparge_rocm._core.util import cdiv
from sparge_rocm._core.workspace import Buffer, spans_of, total_bytes
from sparge_rocm.backends.ck.device import Device, device_of
from sparge_rocm.backends.ck.limits import DTYPE_NAMES
from sparge_rocm.codegen import _backward
from sparge_rocm.codegen._backward import FUSED_TILE, BackwardSpec
from sparge_rocm.codegen._spec import KernelSpec

# In the order of hip_csrc/host/backward.hpp.
_BUFFERS = (
    *("terms", "dk_sums", "dv_sums", "dq_sums"),
    *("transposed_keys", "census", "entries", "counts", "starts"),
)


def specs_for(
    dtype: torch.dtype, head_dim: int, block: tuple[int, int], may_fuse: bool, softcap: bool
) -> list[KernelSpec]:
    """In the order in which the launcher takes them."""
    common = DTYPE_NAMES[dtype], head_dim
    tile_q, tile_k = (min(size, max(_backward.TILES)) for size in block)
    specs = [
        _backward.RowTermsSpec(*common),
        _backward.RoundSumsSpec(*common),
        BackwardSpec("keys", *common, tile_k, softcap),
        BackwardSpec("queries", *common, tile_q, softcap),
    ]
    if may_fuse:
        specs += _backward.MergeListsSpec(), BackwardSpec("fused", *common, FUSED_TILE, softcap)
    return specs


def _buffers(problem: BlockProblem, splits: int, may_fuse: bool) -> dict[str, Buffer]:
    (batch, heads_k, seq_k, dim), lut = problem.k.shape, problem.kv_to_q
    assert lut is not None
    parts, tiles = (batch, heads_k * splits), cdiv(seq_k, FUSED_TILE)
    buffers = {"terms": Buffer((*problem.q.shape[:3], 2), torch.float32)}
    if splits > 1:
        buffers["dk_sums"] = buffers["dv_sums"] = Buffer((*parts, seq_k, dim), torch.float32)
    if may_fuse:
        buffers["dq_sums"] = Buffer(problem.q.shape, torch.float32)
        buffers["transposed_keys"] = Buffer((*parts, tiles, FUSED_TILE, dim), problem.k.dtype)
        buffers["census"] = Buffer((2,), torch.int32)
        buffers["entries"] = Buffer(lut.indices.shape, torch.int32)
        buffers["counts"] = Buffer((*lut.counts.shape[:2], tiles, 3), torch.int32)
        buffers["starts"] = Buffer((*lut.counts.shape[:2], tiles), torch.int32)
    return buffers


class BackwardLaunches:
    """The kernels of all problems with one plan key. They are loaded by the first run."""

    def __init__(self, problem: BlockProblem, splits: int, least_keys: int | None) -> None:
        """`splits` workgroups share the query heads of each tile of keys.

        The fused kernel runs if `least_keys` share each addition to dQ, on average. None is never.
        """
        buffers = _buffers(problem, splits, least_keys is not None)
        self.workspace_bytes = total_bytes(buffers)
        self._spans = spans_of(buffers)
        self._splits, self._least_keys = splits, least_keys
        self._loaded: tuple[Device, _C.BackwardLauncher] | None = None

    def run(
        self, problem: BlockProblem, results: Sequence[torch.Tensor], workspace: torch.Tensor
    ) -> None:
        """`results` are dq, dk and dv."""
        if self._loaded is None:
            self._loaded = self._load(problem)
        device, launcher = self._loaded
        q, k, v, key_mask = problem[:4]
        q_to_kv, kv_to_q, grads = problem.q_to_kv, problem.kv_to_q, problem.grads
        spans = self._spans
        assert v is not None and q_to_kv and kv_to_q and grads
        operands = q, k, v, *map(problem.heads_first, (grads.out, grads.d_out, *results))
        call = (
            [(x.data_ptr(), *strides_of(x)[:3]) for x in operands],
            grads.lse.data_ptr(),
            grads.d_lse.data_ptr(),
            *((0, 0) if key_mask is None else (key_mask.data_ptr(), key_mask.stride(0))),
            (q_to_kv.addresses, q_to_kv.strides),
            (kv_to_q.addresses, kv_to_q.strides),
            [workspace.data_ptr() + spans[name].start if name in spans else 0 for name in _BUFFERS],
            device.stream,
        )
        device.launch(
            launcher.launch,
            call,
            lambda: (
                [q, k, v, key_mask, *grads, *q_to_kv, *kv_to_q],
                [*results, *(workspace[span] for span in spans.values())],
            ),
        )

    def _load(self, problem: BlockProblem) -> tuple[Device, _C.BackwardLauncher]:
        device, options, window = device_of(problem.q.device), problem.options, problem.window
        assert device is not None and problem.kv_to_q is not None
        sizes = _C.BackwardProblem(
            batch=problem.batch,
            heads_q=problem.heads_q,
            heads_k=problem.heads_k,
            seq_q=problem.seq_q,
            seq_k=problem.seq_k,
            head_dim=problem.head_dim,
            block_m=options.block_m,
            block_n=options.block_n,
            splits=self._splits,
            min_offset=window.min_offset,
            max_offset=window.max_offset,
            lut_batch=problem.kv_to_q.counts.shape[0],
            lut_heads=problem.kv_to_q.counts.shape[1],
            least_keys=self._least_keys or 0,
            xcds=device.chip.xcds,
            scale=options.scale,
            softcap=options.softcap,
        )
        block, may_fuse = (options.block_m, options.block_n), self._least_keys is not None
        specs = specs_for(problem.q.dtype, problem.head_dim, block, may_fuse, options.softcap > 0)
        return device, _C.BackwardLauncher(sizes, *device.kernels(specs))
