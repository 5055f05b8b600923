"""What sets the forward kernels apart on gfx950. `TEST_ARCH=gfx950` runs all their tests there."""

import math
from dataclasses import replace

import pytest
import torch
from support import assert_attends, random_qkv

from sparge_rocm import SpargeConfig, attn
from sparge_rocm.cli._row_timing import Row, time_assembly, time_instance
from sparge_rocm.codegen._attention import AttentionSpec, VarlenSpec
from sparge_rocm.emulator._device import Controls, emulate, emulate_with

DEFAULT = AttentionSpec("vsa", "bf16", head_dim=128, block_m=128, masked=True, fill=True)
PAGED = VarlenSpec("bf16", 128)


def modelled(spec, **row):
    with emulate("gfx950"):
        result = time_instance(spec, Row(**row))
    assert result.findings == []
    return result


@pytest.mark.parametrize(
    ("spec", "mfmas"),
    [
        (DEFAULT, {"f32_32x32x16_bf16"}),
        (PAGED, {"f32_32x32x16_bf16"}),
        pytest.param(replace(DEFAULT, dtype="fp16"), {"f32_32x32x16_f16"}, marks=pytest.mark.full),
        pytest.param(replace(DEFAULT, mfma16=True), {"f32_16x16x32_bf16"}, marks=pytest.mark.full),
        pytest.param(
            replace(DEFAULT, quant="int8"),
            {"i32_32x32x32_i8", "f32_32x32x16_bf16"},
            marks=pytest.mark.full,
        ),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_products_are_wide_and_no_key_passes_through_registers(spec, mfmas):
    ran = modelled(spec, tiles=4).launch.instructions
    assert {name.removeprefix("v_mfma_") for name in ran if "mfma" in name} == mfmas
    assert "ds_read_b64_tr_b16" in ran
    assert not any(name.startswith("ds_write") for name in ran)


def test_padded_keys_that_hold_nan_are_cleared_in_lds():
    q, k, v = random_qkv(165, 4096 + 429, heads=(2, 1), dim=128, dtype=torch.bfloat16)
    real = torch.arange(k.shape[2]) % 7 != 3  # which meets every lane's piece of a stage
    k[:, :, ~real] = v[:, :, ~real] = math.nan
    options = {"attn_mask": real[None, None, None], "config": SpargeConfig(topk=0.1)}
    with emulate("gfx950") as gpu:
        result = attn(q, k, v, backend="ck", return_lse=True, **options)
    assert gpu.findings == []
    assert DEFAULT.name in [launch.kernel for launch in gpu.launches]
    assert_attends(result, q, k, v, **options)


def test_a_wait_that_leaves_one_load_too_many_in_flight_is_found():
    def edit(instruction):
        return instruction.text.replace("vmcnt(7)", "vmcnt(8)")

    q, k, v = random_qkv(128, 512, dim=128, dtype=torch.bfloat16)
    real = torch.ones(1, 1, 1, 512, dtype=torch.bool)
    with emulate_with(Controls(arch="gfx950", edit=edit)) as gpu:
        attn(q, k, v, attn_mask=real, topk=0.9, backend="ck")
    assert any(DEFAULT.name in str(each) and "LDS" in str(each) for each in gpu.findings)


@pytest.mark.full
def test_cycles_are_within_a_tenth_of_amds_dense_assembly():
    with emulate("gfx950"):
        assembly = time_assembly(Row())
    assert modelled(DEFAULT).tile_cycles <= 1.1 * assembly.tile_cycles


@pytest.mark.full
def test_shuffled_pages_of_16_cost_at_most_a_tenth_more():
    assert modelled(PAGED).tile_cycles <= 1.1 * modelled(DEFAULT).tile_cycles
