"""What prediction costs, in executed instructions."""

import pytest
from support import random_qkv

import sparge_rocm
from sparge_rocm import SpargeConfig
from sparge_rocm.codegen import _build, _catalog, _prediction
from sparge_rocm.codegen._code_object import CodeObject
from sparge_rocm.emulator._device import Controls, emulate_with

TOKENS = 16384
STOCK_INSTRUCTIONS_PER_TILE = 3072  # CK's dense fp16 kernel at d = 128, as `codegen report` counts


@pytest.mark.parametrize(
    ("config", "share"),
    [
        (SpargeConfig(topk=0.4, predictor="mean", fill=False), 0.03),
        (SpargeConfig(cdf=0.98, sim_threshold=0.0, predictor="mean", fill=False), 0.03),
        (SpargeConfig(predictor="probe", fill=True, min_tokens=0), 0.05),
    ],
    ids=["topk", "cdf", "probe and fill"],
)
def test_prediction_executes_a_small_share_of_dense_attention(config, share):
    """Every workgroup of one head is counted."""
    q, k, v = random_qkv(TOKENS, dim=128)
    controls = Controls(
        workgroups=lambda kernel, grid: [] if "attention" in kernel else range(grid[0])
    )
    with emulate_with(controls) as gpu:
        sparge_rocm.attn(q, k, v, config=config, backend="ck")
    assert gpu.findings == []
    executed = sum(launch.instructions.total() for launch in gpu.launches)
    dense = STOCK_INSTRUCTIONS_PER_TILE * (TOKENS // 128) ** 2
    assert 0 < executed < share * dense


@pytest.mark.parametrize("filters", [("dtype=fp16", "head_dim=64"), ("dtype=bf16", "head_dim=128")])
def test_prediction_uses_no_scratch_and_only_the_probe_and_the_row_order_use_lds(filters):
    specs = list(set(_catalog.select(filters)).intersection(_prediction.instances()))
    kernels = [CodeObject.parse(code).kernel() for code in _build.build_all(specs)]
    assert kernels
    assert [kernel.name for kernel in kernels if kernel.scratch_bytes] == []
    with_lds = sorted(kernel.name.split("_")[1] for kernel in kernels if kernel.lds_bytes)
    assert with_lds == ["probe", "roworder"]
