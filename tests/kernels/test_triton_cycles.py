"""The portable Triton kernels, in the timing model of gfx942."""

import pytest
import torch
from support import key_padding, random_qkv
from support.compiling import GFX942, assert_fit_gfx942, compiled_kernels, missed_on_triton_3_9
from support.cycles import row_of

from sparge_rocm import SpargeConfig, attn
from sparge_rocm.cli._call_timing import time_call
from sparge_rocm.cli._row_timing import Row, time_run
from sparge_rocm.codegen._attention import AttentionSpec
from sparge_rocm.emulator._timing import _parameters


@pytest.mark.default_cases("bf16-{}")
@pytest.mark.parametrize(
    ("dtype", "row", "least_busy"),
    [
        ("bf16", {}, 0.62),
        ("fp16", {}, 0.62),
        ("bf16", {"tiles": 16, "kept": 0.25, "masked": 0.1}, 0.5),
    ],
    ids=str,
)
def test_default_calls_run_two_waves_and_keep_the_matrix_pipes_busy(dtype, row, least_busy):
    result = row_of(AttentionSpec(dtype=dtype, masked=True, fill=True), backend="triton", **row)
    assert result.findings == []
    assert result.timing.resident == 2  # workgroups, each with a wave on every SIMD
    assert result.timing.mfma_busy >= least_busy


@pytest.mark.default_cases("False-torch.bfloat16")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("padded", [False, True])
def test_default_calls_need_no_scratch(dtype, padded):
    q = torch.empty(1, 2, 8192, 128, dtype=dtype)
    mask = key_padding(q, (0, 8000)) if padded else None
    config = SpargeConfig(min_tokens=0)
    assert_fit_gfx942(compiled_kernels(GFX942, q, q, q, mask, config=config, only="block_fwd"))


def test_192_and_128_run_two_waves_and_multiply_no_padding():
    q, k, v = random_qkv(128, 4096, dim=192, dtype=torch.bfloat16)
    assert_fit_gfx942(compiled_kernels(GFX942, q, k, v[..., :128], topk=0.99))
    result = time_run(
        lambda _: attn(q, k, v[..., :128], topk=0.99, backend="triton"), 128, Row(32), "block_fwd"
    )
    assert result.findings == []
    assert result.timing.resident == 2
    assert result.timing.mfma_busy >= 0.6
    products = 128 * 128 * 2 * (192 + 128) / 2048  # a compute unit's cycles, at the full rate
    assert result.tile_cycles * result.timing.mfma_busy == pytest.approx(products, rel=0.01)


@pytest.mark.default_cases("sparse_load")
@pytest.mark.parametrize(
    ("call", "channels", "others"),
    [("sparse_load_backward", 128 + 128, 0), ("mla_128_backward", 576 + 512, 44_000)],
)
def test_a_gather_backward_pass_adds_to_each_key_once_for_128_rows(call, channels, others):
    """The chip's rate of atomics bounds it. `others` are the cycles of launches that have none."""
    result = time_call(call, "triton")
    requests = 128 * channels * 4 / _parameters.ATOMIC_REQUEST_BYTES
    assert result.findings == []
    assert result.cycles <= 1.01 * requests * _parameters.ATOMIC_REQUEST_CYCLES + others


@pytest.mark.full
@missed_on_triton_3_9("it takes 42599 cycles")
def test_the_backward_pass_of_sparse_load_does_not_hide_behind_its_atomics(monkeypatch):
    """A chip with fewer units, such as the MI308X, does not reach their limit."""
    monkeypatch.setattr(_parameters, "ATOMIC_REQUEST_CYCLES", 0)
    assert time_call("sparse_load_backward", "triton").cycles <= 35_000
