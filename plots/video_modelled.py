"""Model on gfx942 what regrouping costs, and the calls of `video_measure.py`'s curves.

Cycles are summed over the workgroups of one head, as if other heads filled the chip. The baseline
is our own dense kernel.
"""

from collections.abc import Iterator

import torch
from _models import Row, write
from accuracy_plot import read
from tqdm import tqdm

from sparge_rocm import SpargeConfig
from sparge_rocm._core.util import cdiv
from sparge_rocm.cli import _row_timing
from sparge_rocm.cli._row_timing import TILE
from sparge_rocm.codegen._attention import AttentionSpec

BLOCKS, HEAD_DIM = 64, 64
METHODS = {
    "spargeattn": SpargeConfig(topk=0.3, predictor="mean", fill=False),
    "sol_attn": SpargeConfig(topk=0.3, predictor="mean"),  # ours that is most like it
    "in_order": SpargeConfig(topk=0.3, regroup=False),
    "regrouped": SpargeConfig(topk=0.3, regroup=True),
}


def attention_cycles(head_dim: int, blocks: int, kept: int, fill: bool) -> float:
    spec = AttentionSpec(dtype="bf16", head_dim=head_dim, masked=fill, fill=fill)
    row = _row_timing.Row(kept, kept / blocks)
    return _row_timing.time_instance(spec, row).tile_cycles * kept * blocks


def speedups() -> Iterator[Row]:
    dense = attention_cycles(HEAD_DIM, BLOCKS, BLOCKS, False)
    operands = _row_timing.random_operands(BLOCKS * TILE, BLOCKS, HEAD_DIM, torch.bfloat16)
    kept = {row["topk"]: round(float(row["density"]) * BLOCKS) for row in read("video_curves")}
    for method, config in tqdm(METHODS.items()):
        others = sum(cycles for _, cycles in _row_timing.time_prediction(*operands, config))
        for topk, count in kept.items():
            cycles = others + attention_cycles(HEAD_DIM, BLOCKS, count, config.fill)
            yield {"method": method, "topk": topk, "speedup": dense / cycles}


def costs(tokens: int) -> Row:
    """At d = 128. CK's kernels have the prefix, and regrouping's do not."""
    blocks = cdiv(tokens, TILE)
    dense = attention_cycles(128, BLOCKS, BLOCKS, False) * (blocks / BLOCKS) ** 2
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
