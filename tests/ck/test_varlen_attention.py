"""What only CK's ragged attention kernel does: split rows, packed heads and its paged loader."""

import math
from types import SimpleNamespace

import pytest
import torch
from support.chip import ARCH, emulate, multiply_adds
from support.varlen import Batch

from sparge_rocm import attn_varlen, reference
from sparge_rocm.codegen._attention import VarlenCombineSpec, VarlenSpec
from sparge_rocm.codegen._build import build
from sparge_rocm.codegen._code_object import CodeObject

SPEC = VarlenSpec("fp16", 64)
MULTIPLY_ADDS_A_TILE = 2 * 128 * 128 * 64
REFERENCE = SimpleNamespace(predict=reference.predict, warp_rows=32)


def attend(arguments, **options):
    """The results, and each kernel's launch."""
    with emulate() as gpu:
        result = attn_varlen(**arguments, **options, backend="ck", return_lse=True)
    assert gpu.findings == []
    return result, {launch.kernel: launch for launch in gpu.launches}


def tiles_visited(launches):
    return multiply_adds(launches[SPEC.name].instructions) / MULTIPLY_ADDS_A_TILE


@pytest.mark.parametrize(("queries", "tiles"), [(1, 1), (18, 1), (19, 2), (128, 7)])
def test_a_kv_heads_query_heads_share_a_tiles_rows(queries, tiles):
    batch = Batch([(queries, 128)], heads=(14, 2))
    result, launches = attend(batch.paged(), is_causal=True)
    batch.check(REFERENCE, result, is_causal=True)
    assert tiles_visited(launches) == 2 * tiles


def test_a_decode_visits_only_its_window():
    _, launches = attend(Batch([(1, 2000)], heads=(4, 1)).paged(), window=(200, 0))
    assert tiles_visited(launches) == 2  # keys 1799 to 1999


def test_split_rows_are_right_whatever_their_batch():
    """Two decodes, with two splits and none, and a long request whose only block has three."""
    batch = Batch([(1, 8300), (1, 90), (70, 12300)], heads=(2, 1))
    options = {"is_causal": True, "topk": 0.1}
    result, launches = attend(batch.paged(48), **options)
    assert VarlenCombineSpec("fp16", 64).name in launches
    batch.check(REFERENCE, result, **options)

    del batch.requests[1:]
    alone, _ = attend(batch.packed(), **options)
    assert all(torch.equal(x[:1], y) for x, y in zip(result, alone, strict=True))


def test_a_nan_in_one_split_spoils_the_row():
    batch = Batch([(1, 8192)], heads=(2, 2))
    batch.requests[0][1][0, 1, 8000] = math.nan
    (out, lse), _ = attend(batch.packed())
    assert out[0, 1].isnan().all() and lse[0, 1].isnan()
    assert out[0, 0].isfinite().all() and lse[0, 0].isfinite()


@pytest.mark.parametrize("far", ["page", "stride"])
def test_pages_beyond_4_gib(far):
    """Memory that is never touched is never mapped."""
    near = Batch([(20, 90)], heads=(2, 1)).paged(48)
    expected, _ = attend(near)
    used, size = near["block_table"][0, :2], 2 * 48 * 64
    last, stride = (2**31 // size + 1, size) if far == "page" else (1, 2**31 + size)
    storage = torch.empty(last * stride + size, dtype=torch.float16)
    cache = storage.as_strided((last + 1, 2, 48, 1, 64), (stride, size // 2, 64, 64, 1))
    for page, source in zip((last, 0), used, strict=True):
        cache[page] = torch.stack([near["k"][source], near["v"][source]])
    table = torch.tensor([[last, 0]], dtype=torch.int32)
    result, _ = attend(near | {"k": cache[:, 0], "v": cache[:, 1], "block_table": table})
    assert all(map(torch.equal, result, expected))


@pytest.mark.full
def test_the_fullest_instance_has_no_scratch_and_two_waves_per_simd():
    kernel = CodeObject.parse(build(VarlenSpec("bf16", 192, "fn", softcap=True), ARCH)).kernel()
    assert kernel.scratch_bytes == 0
    assert kernel.occupancy() >= 2
