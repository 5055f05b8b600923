"""What is particular to CK in the probe and in fill. tests/test_probe_fill.py has the rest."""

import math

import pytest
import torch
from support import assert_attends, assert_selects, key_padding, random_qkv, relative_l1
from support.chip import emulate, multiply_adds

import sparge_rocm
from sparge_rocm import SpargeConfig, reference
from sparge_rocm._validate import parse
from sparge_rocm.backends.ck.launch import Launches


def config(**fields):
    return SpargeConfig(predictor="probe", fill=True, **fields)


def work_of(gpu, family):
    return sum(multiply_adds(x.instructions) for x in gpu.launches if family in x.kernel)


@pytest.mark.parametrize("masks", [{}, {"window": (1500, 100)}], ids=str)
def test_the_probe_shares_out_queries_and_keys(masks):
    q, k, _ = random_qkv(33 * 64 + 9, 17 * 128 + 3, dim=128, dtype=torch.bfloat16)
    arguments = {"config": config(cdf=0.7, block_m=64), **masks}
    with emulate() as gpu:
        pattern = sparge_rocm.predict(q, k, backend="ck", **arguments)
    assert gpu.findings == []
    assert gpu.launches[0].grid == (2 * 2, 1, 1)
    assert_selects(pattern, q, k, **arguments)


def test_a_head_that_keeps_everything_is_neither_probed_nor_filled():
    q, k, v = random_qkv(128, 5 * 128, heads=(2, 1))
    with emulate() as gpu:
        sparge_rocm.attn(q, k, v, config=config(topk=(1.0, 0.0)), backend="ck")
        kept = sparge_rocm.predict(q, k, config=config(topk=(1.0, 0.0)), backend="torch").to_mask()
    per_product = 128 * 128 * 64
    assert work_of(gpu, "probe") == 5 * per_product
    assert work_of(gpu, "attention") == (kept.sum() + 1) * 2 * per_product


def test_only_pooled_tiles_with_a_filled_block_are_visited():
    """With a given map, in which the row keeps nothing and so is made of fill alone."""
    q, k, v = random_qkv(20, 3 * 4096 + 40)
    mask = key_padding(k, (4096 + 77, k.shape[2]))
    mask[..., 2 * 4096 : 3 * 4096] = False
    arguments = {"attn_mask": mask, "config": config(topk=0.5)}
    nothing = torch.zeros(1, 1, 1, 97, dtype=torch.bool)
    problem = parse(q, k, v, **arguments).problem._replace(block_mask=nothing)
    launches = Launches(problem)
    workspace = torch.full([launches.workspace_bytes], 255, dtype=torch.uint8)
    result = torch.empty_like(q), torch.empty(1, 1, 20)
    with emulate() as gpu:
        launches.run(problem, result, workspace)
    assert gpu.findings == []
    assert work_of(gpu, "attention") == 2 * (2 * 128 * 128 * 64)
    assert_attends(result, q, k, v, chosen=sparge_rocm.BlockPattern.from_mask(nothing), **arguments)


def test_groups_that_no_query_sees_may_hold_anything():
    q, k, v = random_qkv(512, 1000)
    arguments = {"is_causal": True, "config": config(topk=0.0, keep_diagonal=False)}
    with emulate() as gpu:
        expected = sparge_rocm.attn(q, k, v, backend="ck", **arguments)
        k[:, :, 512:] = v[:, :, 512:] = math.nan
        assert torch.equal(sparge_rocm.attn(q, k, v, backend="ck", **arguments), expected)
    assert gpu.findings == []


def test_an_empty_group_does_not_coarsen_the_int8_scale_of_the_others():
    q, k, v = random_qkv(64, 1024)
    k[..., 0] += 500
    q[..., 0] = 0
    arguments = {"attn_mask": key_padding(k, (0, 900)), "config": config(topk=0.0, quant="int8")}
    with emulate():
        _, lse = sparge_rocm.attn(q, k, v, backend="ck", return_lse=True, **arguments)
    torch.testing.assert_close(
        lse.double(), reference.attn(q, k, v, **arguments)[1], atol=0.03, rtol=0
    )


@pytest.mark.parametrize("topk", [1.0, 0.0], ids=["kept tiles", "pooled tiles"])
def test_the_torch_back_end_rounds_to_8_bits_as_the_kernel_does(topk):
    q, k, v = random_qkv(40, 4500)
    arguments = {"window": (3000, None), "align": "bottom_right"}
    arguments["config"] = config(topk=topk, quant="int8_fp8")
    with emulate():
        out = sparge_rocm.attn(q, k, v, backend="ck", **arguments)
    assert relative_l1(out, reference.attn(q, k, v, **arguments)[0]) > 0.01
    assert relative_l1(sparge_rocm.attn(q, k, v, backend="torch", **arguments), out) < 1e-3


def test_tall_blocks_fill_in_from_several_pooled_tiles():
    q, k, v = random_qkv(300, 2 * 2048 + 100)
    rule = config(topk=0.1, block_m=256, block_n=64, pipeline="jenga")
    arguments = {"attn_mask": key_padding(k, (70, 4150)), "config": rule}
    with emulate() as gpu:
        result = sparge_rocm.attn(q, k, v, backend="ck", return_lse=True, **arguments)
        pattern = sparge_rocm.predict(q, k, backend="ck", **arguments)
    assert gpu.findings == []
    assert_selects(pattern, q, k, **arguments)
    assert_attends(result, q, k, v, chosen=pattern, **arguments)


def test_fill_reads_keys_with_other_strides_than_the_groups():
    q, k, v = (x.transpose(1, 2).contiguous() for x in random_qkv(70, 900, batch=2, heads=(3, 3)))
    k, v = torch.stack([k, v], 2).unbind(2)
    arguments = {"layout": "bshd", "config": config(topk=0.0)}
    with emulate() as gpu:
        result = sparge_rocm.attn(q, k, v, backend="ck", return_lse=True, **arguments)
    assert gpu.findings == []
    assert_attends(result, q, k, v, **arguments)
