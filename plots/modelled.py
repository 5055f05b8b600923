"""Model the gfx942 kernels against AMD's dense assembly.

usage: python plots/modelled.py [speedups | calls]

`speedups` writes modelled.csv, which `speed.py` draws: probe and fill for one head of 16384 tokens
at d = 128 in bf16. Prediction is run whole, once, since the density hardly changes it. Attention is
run for one row of blocks, which stands for all 128.

`calls` writes modelled_calls.csv, with the figures of `sparge-rocm codegen report --call all`.
"""

import argparse

import torch
from _models import Row, write
from tqdm import tqdm

from sparge_rocm import SpargeConfig
from sparge_rocm.cli import _call_timing, _row_timing
from sparge_rocm.cli._calls import CALLS
from sparge_rocm.cli._row_timing import TILE
from sparge_rocm.codegen._attention import AttentionSpec

BLOCKS = 128
KEPT_BLOCKS = (13, 26, 38, 51, 77, 115)
CONFIGS = [
    SpargeConfig(topk=0.4, quant=quant, regroup=False) for quant in ("none", "int8", "int8_fp8")
]


def speedups() -> None:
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


def calls() -> None:
    table: list[Row] = []
    for name, call in tqdm(CALLS.items()):
        for contender in _call_timing.contenders(name):
            if result := _call_timing.time_call(name, contender):
                table.append(
                    {
                        "call": name,
                        "kernels": contender,
                        "unit": call.unit,
                        "cycles": round(result.cycles),
                        "launches": len(result.launches),
                        "main_mfma_busy": round(result.main.mfma_busy, 3),
                        "findings": len(result.findings),
                    }
                )
    write("modelled_calls", table)


def main() -> None:
    tables = {"speedups": speedups, "calls": calls}
    parser = argparse.ArgumentParser()
    parser.add_argument("table", nargs="?", choices=tables, help="default: both")
    chosen = parser.parse_args().table
    for name in [chosen] if chosen else tables:
        tables[name]()


if __name__ == "__main__":
    main()
