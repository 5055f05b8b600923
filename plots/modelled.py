"""Model probe and fill on gfx942 against AMD's dense assembly, and write modelled.csv.

One head of 16384 tokens at d = 128 in bf16. Prediction is run whole, once, since the density hardly
changes it. Attention is run for one row of blocks, which stands for all 128. `speed.py` draws the
result.
"""

import torch
from _models import Row, write
from tqdm import tqdm

from sparge_rocm import SpargeConfig
from sparge_rocm.cli import _row_timing
from sparge_rocm.cli._row_timing import TILE
from sparge_rocm.codegen._attention import AttentionSpec

BLOCKS = 128
KEPT_BLOCKS = (13, 26, 38, 51, 77, 115)
CONFIGS = [
    SpargeConfig(topk=0.4, quant=quant, regroup=False) for quant in ("none", "int8", "int8_fp8")
]


def main() -> None:
    dense = _row_timing.time_assembly(_row_timing.Row(BLOCKS)).tile_cycles * BLOCKS**2
    operands = _row_timing.random_operands(BLOCKS * TILE, BLOCKS, 128, torch.bfloat16)
    table: list[Row] = []
    for config in tqdm(CONFIGS):
        prediction = sum(cycles for _, cycles in _row_timing.time_prediction(*operands, config))
        spec = AttentionSpec("vsa", "bf16", 128, TILE, True, "none", config.quant, fill=True)
        for kept in KEPT_BLOCKS:
            row = _row_timing.time_instance(spec, _row_timing.Row(kept, kept / BLOCKS))
            attention = row.tile_cycles * kept * BLOCKS
            table.append(
                {
                    "quant": config.quant,
                    "density": kept / BLOCKS,
                    "prediction_cycles": round(prediction),
                    "attention_cycles": round(attention),
                    "dense_cycles": round(dense),
                    "speedup": dense / (prediction + attention),
                }
            )
    write("modelled", table)


if __name__ == "__main__":
    main()
