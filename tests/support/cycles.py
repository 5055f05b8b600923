"""Modelled cycles of the gfx942 kernels, and of those that they are held against.

A row's result has `.tile_cycles`, `.timing` (`mfma_busy`, `stalls`), `.launch` and `.findings`.
"""

import functools

import torch
from emulator.foreign_kernels import stock_ck_d64

from sparge_rocm.cli import _row_timing
from sparge_rocm.cli._row_timing import TILE, Row
from sparge_rocm.codegen._attention import StockDenseSpec
from support.inputs import random_qkv


@functools.cache
def row_of(spec, backend="ck", **row):
    """One row of blocks in an instance. `row` has the fields of `Row`."""
    return _row_timing.time_instance(spec, Row(**row), backend)


@functools.cache
def assembly_row(variant="rtna", **row):
    return _row_timing.time_assembly(Row(**row), variant)


@functools.cache
def stock_row(head_dim=128, causal=False, **row):
    """CK's dense kernel: fp16 at d = 128; bf16 at d = 64, where alone it can be causal."""
    if head_dim == 128 and not causal:
        return row_of(StockDenseSpec(), **row)
    assert head_dim == 64
    row = Row(**row)
    operands = _row_timing.random_operands(TILE, row.tiles, head_dim, torch.bfloat16)
    return _row_timing.time_run(lambda gpu: stock_ck_d64(gpu, *operands, causal), TILE, row)


def prediction_cycles(config, tokens, head_dim=128, backend="ck"):
    """(kernel, total cycles) of each launch that precedes attention, for one head."""
    operands = random_qkv(tokens, dim=head_dim)
    return _row_timing.time_prediction(*operands, config, backend)
