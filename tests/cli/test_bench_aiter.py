"""`bench` beside a stand-in for aiter, which has its signatures, layouts and checks."""

import csv
import enum
import sys
import types

import pytest
import torch
import torch.nn.functional as F

from sparge_rocm.cli import main
from sparge_rocm.cli._bench import _aiter

AttentionFormat = enum.IntEnum("AttentionFormat", {"FP8_E4M3_FNUZ": 4, "INT8": 10})


def over_blocks(q, k, v, blocks, keys, scale):
    assert blocks.dtype == torch.bool
    assert blocks.shape == (*q.shape[:2], -(-q.shape[2] // 256), -(-k.shape[2] // keys))
    cells = blocks.repeat_interleave(256, 2).repeat_interleave(keys, 3)
    cells = cells[:, :, : q.shape[2], : k.shape[2]]
    wide = (x.float() for x in (q, k, v))
    return F.scaled_dot_product_attention(*wide, cells, scale=scale).bfloat16()


def mha_v4(
    q, k, v, q_format, k_format, v_format,
    softmax_scale=None, out=None, return_lse=False, block_mask=None,
):  # fmt: skip
    assert (q_format, k_format, v_format) == (10, 10, 4)
    assert all(x.dtype == torch.bfloat16 and x.is_contiguous() for x in (q, k, v))
    if q.shape[-1] != 128:
        raise ValueError("head dimension 128 only")
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return over_blocks(q, k, v, block_mask, 64, softmax_scale).transpose(1, 2)


def block_attn_mask_to_ragged_lut(block_attn_mask, num_heads=None, return_none_if_dense=False):
    counts = block_attn_mask.sum(-1, dtype=torch.int32).flatten()
    return block_attn_mask.nonzero()[:, 3].int(), counts.cumsum(0).int() - counts, counts


def fav3_sage_wrapper_func(
    q, k, v, softmax_scale=None, causal=False, *, layout="bshd", config=None, block_lut=None
):
    assert layout == "bhsd" and not causal
    columns, _, counts = block_lut
    blocks = torch.zeros(len(counts), -(-k.shape[2] // 128), dtype=torch.bool)
    blocks[torch.repeat_interleave(counts), columns] = True
    return over_blocks(q, k, v, blocks.unflatten(0, (*q.shape[:2], -1)), 128, softmax_scale)


@pytest.fixture
def aiter(monkeypatch):
    modules = {
        "aiter": {},
        "aiter.ops.mha_v4": {
            "AttentionFormat": AttentionFormat,
            "mha_v4": mha_v4,
            "mha_v4_kv_tile": lambda: 64,
            "native_fp8_format": lambda: AttentionFormat.FP8_E4M3_FNUZ,
        },
        "aiter.ops.triton.attention.fav3_sage": {
            "fav3_sage_wrapper_func": fav3_sage_wrapper_func,
            "get_sage_fwd_configs": lambda: {"BLOCK_M": 256, "BLOCK_N": 128},
        },
        "aiter.ops.triton.attention.utils": {
            "block_attn_mask_to_ragged_lut": block_attn_mask_to_ragged_lut
        },
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
        vars(module).update(members)
    monkeypatch.setattr(_aiter, "serves", lambda q: True)


def aiter_rows(folder, tokens, head_dim, *arguments, status=0):
    path = folder / "bench.csv"
    shape = ["--shape", "1", "2", str(tokens), str(head_dim)]
    assert main(["bench", *shape, "--rounds", "1", "--out", str(path), *arguments]) == status
    rows = [x for x in csv.DictReader(path.read_text().splitlines()) if x["method"] == "aiter"]
    assert all(float(x["ms"]) > 0 and float(x["kernel_error"]) < 0.01 for x in rows)
    return [(x["backend"], float(x["density"])) for x in rows]


def test_both_kernels_are_timed_once_at_each_of_our_densities(aiter, tmp_path):
    rows = aiter_rows(tmp_path, 512, 128, "--topk", "0.25", "0.5", "--block-m", "64", "128")
    assert rows == [(name, kept) for kept in (0.25, 0.5) for name in ("mha_v4", "sage")]


@pytest.mark.parametrize(
    ("tokens", "head_dim", "reason"), [(600, 128, "multiple of 64"), (640, 64, "128 only")]
)
def test_a_kernel_that_cannot_run_says_why(aiter, tmp_path, notices, tokens, head_dim, reason):
    assert aiter_rows(tmp_path, tokens, head_dim, "--topk", "0.4") == [("sage", 0.4)]
    assert "mha_v4 was not timed" in notices.text and reason in notices.text


def test_a_kernel_that_ignores_the_blocks_is_not_timed(aiter, tmp_path):
    sys.modules["aiter.ops.mha_v4"].mha_v4 = lambda *arguments, block_mask, **_: mha_v4(
        *arguments, block_mask=torch.ones_like(block_mask)
    )
    assert aiter_rows(tmp_path, 512, 128, "--topk", "0.5", status=1) == [("sage", 0.5)]


def test_without_aiter_nothing_is_said(monkeypatch, tmp_path, notices):
    monkeypatch.setattr(_aiter, "serves", lambda q: True)
    assert aiter_rows(tmp_path, 512, 128, "--topk", "0.5") == []
    assert "aiter" not in notices.text
