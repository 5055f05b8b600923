"""Model on gfx942 what regrouping costs, and the calls of `video_gpu.py`.

Cycles are summed over the workgroups of one head, as if other heads filled the chip. The baseline
is our own dense kernel.
"""

import functools
from collections.abc import Iterator

import torch
from _models import Row, write
from _video_curve import configs
from tqdm import tqdm
from video_gpu import TOPKS

from sparge_rocm import SpargeConfig
from sparge_rocm._core.util import cdiv
from sparge_rocm.cli import _row_timing
from sparge_rocm.cli._row_timing import TILE
from sparge_rocm.codegen._attention import AttentionSpec

BLOCKS, HEAD_DIM = 256, 64


@functools.cache
def attention_cycles(head_dim: int, blocks: int, kept: int, fill: bool) -> float:
    spec = AttentionSpec(dtype="bf16", head_dim=head_dim, masked=fill, fill=fill)
    row = _row_timing.Row(kept, kept / blocks)
    return _row_timing.time_instance(spec, row).tile_cycles * kept * blocks


def dense_cycles(head_dim: int, blocks: int) -> float:
    """From a row of 64 tiles."""
    return attention_cycles(head_dim, 64, 64, False) * (blocks / 64) ** 2


def speedups() -> Iterator[Row]:
    dense = dense_cycles(HEAD_DIM, BLOCKS)
    operands = _row_timing.random_operands(BLOCKS * TILE, BLOCKS, HEAD_DIM, torch.bfloat16)
    for method, config in tqdm(configs(TOPKS[0]).items()):
        others = sum(cycles for _, cycles in _row_timing.time_prediction(*operands, config))
        for topk in TOPKS:
            count = int(topk * BLOCKS) + 1  # with the sink
            cycles = others + attention_cycles(HEAD_DIM, BLOCKS, count, config.fill)
            yield {"method": method, "topk": topk, "speedup": dense / cycles}


def costs(tokens: int) -> Row:
    """At d = 128. CK's kernels have the prefix, and regrouping's do not."""
    blocks = cdiv(tokens, TILE)
    dense = dense_cycles(128, blocks)
    q, k, v = (
        x[:, :, :tokens] for x in _row_timing.random_operands(tokens, blocks, 128, torch.bfloat16)
    )
    launches = _row_timing.time_prediction(q, k, v, SpargeConfig(regroup=True, predictor="mean"))
    copies = sum(cycles for name, cycles in launches if name == "copy_tokens")
    both = sum(cycles for name, cycles in launches if not name.startswith("sparge_"))
    return {"tokens": tokens, "sorting": (both - copies) / dense, "copies": copies / dense}


def main() -> None:
    write("video_speedups", list(speedups()))
    write("regroup_costs", [costs(tokens) for tokens in (32760, 75600)])


if __name__ == "__main__":
    main()
