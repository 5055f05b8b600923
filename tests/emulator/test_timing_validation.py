"""The timing model against measurements that others made on an MI300X.

docs/internals/timing-model.md has the sources. No kernel of this project appears here.
"""

import functools

import pytest
import torch
from foreign_kernels import HEAD_DIM, amd_assembly
from support import random_qkv
from support.cycles import assembly_row, stock_row

from sparge_rocm.cli._call_timing import time_call
from sparge_rocm.emulator._assembly import Category
from sparge_rocm.emulator._device import Controls, emulate_with
from sparge_rocm.emulator._timing import _parameters


@functools.cache
def causal_assembly(tokens):
    """All its workgroups are equally long."""
    inputs = random_qkv(tokens, dim=HEAD_DIM, dtype=torch.bfloat16)
    with emulate_with(Controls(workgroups=lambda *_: [0], timed=lambda _: True)) as gpu:
        amd_assembly(gpu, "fwd_hd128_bf16_causal_rtna", *inputs)
    return gpu.launches[0].timing


def causal_stock_d64():
    """The mean row of 16384 tokens."""
    return stock_row(64, causal=True, tiles=64).timing


def assert_lds_use(timing, measured):
    """`measured` is LdsUtil / MfmaUtil, which may or may not count the loads straight to LDS."""
    own = [each for each in timing._profile if each.instruction.category is Category.LDS]
    without_loads = sum(each.executions * each.bank_cycles for each in own) / timing.cycles
    assert without_loads / timing.mfma_busy == pytest.approx(measured, rel=0.025)
    assert without_loads < measured * timing.mfma_busy < timing.lds_busy


@pytest.mark.parametrize(
    ("tokens", "counter", "excess"),
    [(1024, 0.578, 0.125), (2048, 0.665, 0.08), (4096, 0.724, 0.055), (8192, 0.763, 0.04)],
)
def test_the_assemblys_counters_on_short_rows(tokens, counter, excess):
    assert 1 <= causal_assembly(tokens).mfma_busy / counter <= 1 + excess


def test_the_assemblys_counters_on_long_rows():
    timing = causal_assembly(16384)
    assert timing.mfma_busy == pytest.approx(0.781, rel=0.035)
    assert_lds_use(timing, 0.550)


@pytest.mark.full
def test_stock_cks_counters():
    timing = causal_stock_d64()
    assert 1 <= timing.mfma_busy / 0.456 <= 1.16
    assert_lds_use(timing, 0.844)


@pytest.mark.full
def test_the_backward_kernels_change_places_when_atomics_run_short(monkeypatch):
    """The first ratio is the one that the limit was fitted to. The MI308's is independent of it."""

    def advantage_of_32_bits():
        wide, narrow = (time_call("backward", f"assembly_atomic{bits}").cycles for bits in (32, 16))
        return narrow / wide

    assert advantage_of_32_bits() ** 0.575 == pytest.approx(0.904, abs=0.02)
    monkeypatch.setattr(_parameters, "ATOMIC_REQUEST_CYCLES", 0)  # a quarter of the units
    assert advantage_of_32_bits() == pytest.approx(1.035, abs=0.01)  # and no limit on power


@pytest.mark.full
def test_the_published_kernels_keep_their_order_and_distance():
    """The card is limited by power, so rates follow the busy share to the power of 0.575."""

    def rate(timing):
        return (timing.mfma_busy / assembly_row("rtna").timing.mfma_busy) ** 0.575

    rtz, rtne = (rate(assembly_row(variant).timing) for variant in ("rtz", "rtne"))
    causal = 0.97 * rate(causal_assembly(8192))  # 3% of its products are masked out
    stock = 654 / 708 * rate(stock_row().timing)  # AMD's GEMM rates, fp16 over bf16
    assert rtz > 1 > max(rtne, causal) >= min(rtne, causal) > stock
    published = [(rtz, 1.07, 1.09), (rtne, 0.94, 0.96), (causal, 0.91, 0.95), (stock, 0.80, 0.86)]
    for modelled, low, high in published:
        assert low - 0.015 <= modelled <= high + 0.015
