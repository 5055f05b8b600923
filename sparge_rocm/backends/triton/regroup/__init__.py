"""Sort each head's tokens into equal clusters. docs/internals/algorithm.md has the method.

These kernels serve the `ck` back end too. Each launch takes all heads' queries and keys at once.
"""

import torch

from sparge_rocm._core.problem import BlockProblem
from sparge_rocm._core.regrouping import SKETCH_SAMPLES, SKETCH_SIZE
from sparge_rocm._core.workspace import Buffer
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.triton.block import plan as block_plan
from sparge_rocm.backends.triton.block.plan import BlockRecorder, padded_dim
from sparge_rocm.backends.triton.device import device_for
from sparge_rocm.backends.triton.launch import Launches
from sparge_rocm.backends.triton.regroup import locality, samples, sequences, sketch, split


def unsupported(problem: BlockProblem) -> str | None:
    """It reads Q and K as prediction does, and nothing else."""
    exact = problem.options._replace(quant="none", pv_skip="none")
    return block_plan.unsupported(problem._replace(v=None, options=exact))


def plan(problem: BlockProblem) -> Plan:
    return Launches(device_for(problem.q), _buffers(problem), _regroup, BlockRecorder).plan


def _regroup(recorder: BlockRecorder) -> None:
    sequences.list_movable(recorder)
    samples.run(recorder)
    locality.run(recorder)
    sketch.run(recorder)
    sequences.write_orders(recorder, split.run(recorder))


def _buffers(problem: BlockProblem) -> dict[str, Buffer]:
    count, dim = sequences.count(problem), padded_dim(problem)
    tokens = problem.batch * (problem.heads_q * problem.seq_q + problem.heads_k * problem.seq_k)
    positions = Buffer((problem.batch, problem.seq_q + problem.seq_k), torch.int32)
    members = Buffer((tokens,), torch.int32)
    return {
        "movable": positions,  # the tokens to sort, and then the padding among them
        "ranks": positions,  # of each place among the movable ones, or -1
        "counts": Buffer((count,), torch.int32),  # of tokens to sort
        "samples": Buffer((count, SKETCH_SAMPLES, dim), problem.q.dtype),
        "band_masses": Buffer(
            (problem.batch, problem.heads_k, locality.TILES.value), torch.float32
        ),
        "directions": Buffer((count, dim, SKETCH_SIZE), problem.q.dtype),
        "origins": Buffer((count, SKETCH_SIZE), torch.float32),
        "sketches": Buffer((tokens, SKETCH_SIZE), torch.float16),
        "members": members,  # the tokens to sort, cluster by cluster
        "next_members": members,
        "bins": Buffer((tokens + (count + 1) * split.BIN_ALIGNMENT.value,), torch.uint8),
    }
