"""What is particular to CK's backward pass. The shared tests compare its gradients."""

import contextlib
import functools
import math
from collections import Counter

import pytest
import torch
from support import cells_of, key_padding, random_qkv
from support.chip import ARCH, multiply_adds
from support.gradients import assert_differentiates, results_of
from torch.nn.attention.flex_attention import BlockMask

from sparge_rocm import BlockPattern, attn, range_attn
from sparge_rocm._core.device import Chip
from sparge_rocm.backends.ck.backward_launch import BackwardLaunches
from sparge_rocm.backends.ck.trials.block_bwd import BackwardTrial
from sparge_rocm.codegen import _build
from sparge_rocm.codegen._backward import FUSED_TILE, BackwardSpec
from sparge_rocm.codegen._code_object import CodeObject
from sparge_rocm.emulator._device import Controls, emulate_with
from sparge_rocm.emulator._timing._parameters import ATOMIC_REQUEST_BYTES, ATOMIC_REQUEST_CYCLES

ONE_UNIT = Chip(xcds=1, compute_units=1)  # which splits no group of heads
SHARED = [[1, 1, 1, 0], [0, 1, 1, 1], [1, 1, 0, 0]]  # 204 keys for each addition to dQ
APART = [[1, 0, 1, 0], [0, 1, 0, 1], [0, 1, 0, 0]]
FUSES = ARCH == "gfx942"  # gfx950 only does so under a softcap


def pattern_of(table, block=(128, 128)):
    table = torch.as_tensor(table).bool()
    return BlockPattern.from_mask(table[(None,) * (4 - table.dim())], block)


def on_ck(**options):
    return functools.partial(attn, backend="ck", return_lse=True, **options)


def over_blocks(table, softcap):
    """Attention over a table's blocks of 128, for one batch item. Only ranges take a softcap."""
    if not softcap:
        return on_ck(pattern=pattern_of(table))
    starts = 128 * torch.as_tensor(table).nonzero().T
    ranges = [torch.stack([each, each + 128], 1).tolist() for each in starts]

    def function(*operands):
        packed = (x[0].transpose(0, 1) for x in operands)
        results = range_attn(*packed, *ranges, softcap=softcap, backend="ck", return_lse=True)
        return tuple(x.transpose(0, 1)[None] for x in results)

    return function


@contextlib.contextmanager
def emulating(deterministic=False, arch=ARCH, **controls):
    torch.use_deterministic_algorithms(deterministic)
    try:
        with emulate_with(Controls(arch=arch, **controls)) as gpu:
            yield gpu
    finally:
        torch.use_deterministic_algorithms(False)
    assert gpu.findings == []


def instructions(gpu):
    """How often the waves of the backward pass ran each."""
    launches = (each for each in gpu.launches if each.kernel.startswith("sparge_backward"))
    return sum((each.instructions for each in launches), Counter())


def executed(gpu, prefix):
    return sum(count for name, count in instructions(gpu).items() if name.startswith(prefix))


@pytest.mark.full
@pytest.mark.parametrize(
    ("arch", "softcap", "table", "deterministic", "products"),
    [
        ("gfx942", 0, SHARED, False, 5),
        ("gfx942", 0, SHARED, True, 7),
        ("gfx942", 0, APART, False, 7),
        ("gfx950", 0, [[1] * 4] * 3, False, 7),
        ("gfx950", 6, [[1, 1, 1, 1], *SHARED[1:]], False, 5),
        ("gfx950", 6, SHARED, False, 7),
    ],
)
def test_five_products_where_enough_keys_share_their_lists(
    arch, softcap, table, deterministic, products
):
    q, k, v = random_qkv(384, 512, heads=(1, 1), dim=128, dtype=torch.bfloat16)
    pattern = pattern_of(table)
    function, seen = over_blocks(table, softcap), cells_of(pattern, 384, 512)
    with emulating(deterministic, arch) as gpu:
        assert_differentiates(function, q, k, v, seen, softcap=softcap)
    assert multiply_adds(instructions(gpu)) == products * 128**3 * pattern.to_mask().sum()
    assert (executed(gpu, "buffer_atomic") > 0) == (products == 5)


@pytest.mark.parametrize(
    "chip",
    [pytest.param(ONE_UNIT, marks=pytest.mark.full), Chip(xcds=3, compute_units=2)],
    ids=["whole", "split"],
)
@pytest.mark.parametrize("table", [SHARED, APART], ids=["fused", "apart"])
def test_each_head_and_batch_item_has_its_own_lists(table, chip):
    q, k, v = random_qkv(300, 500, batch=2, heads=(4, 1))
    tables = torch.tensor(table).repeat(2, 4, 1, 1)
    tables[0, 1], tables[1, 0], tables[1, 3] = 0, tables[0, 0].flip(0), tables[0, 0].flip(1)
    pattern, mask = pattern_of(tables), key_padding(k, (0, 450), (30, 500))
    with emulating(chip=chip) as gpu:
        seen = cells_of(pattern, 300, 500) & mask
        assert_differentiates(on_ck(pattern=pattern, attn_mask=mask), q, k, v, seen)
    assert (executed(gpu, "buffer_atomic") > 0) == (FUSES and table is SHARED)


@pytest.mark.full
@pytest.mark.parametrize("deterministic", [False, True])
def test_tall_blocks_and_one_that_nothing_lists(deterministic):
    q, k, v = random_qkv(300, 500)
    pattern = pattern_of([[1, 0, 1, 1, 1, 1, 1, 1], [1, 0, 1, 0, 1, 1, 1, 0]], (256, 64))
    junk = torch.zeros_like(k)
    junk[:, :, 64:128] = math.nan

    def spoilt(q, k, v):
        return on_ck(pattern=pattern)(q, k + junk, v + junk)

    with emulating(deterministic) as gpu:
        assert_differentiates(spoilt, q, k, v, cells_of(pattern, 300, 500))
    assert (executed(gpu, "buffer_atomic") > 0) == (FUSES and not deterministic)


@pytest.mark.full
def test_a_block_that_is_listed_as_full_and_as_masked_counts_twice():
    q, k, v = random_qkv(256)
    lists = torch.full((1, 1, 2), 2).int(), torch.tensor([[[[1, 0], [0, 1]]]]).int()
    flex = BlockMask.from_kv_blocks(*lists, *lists, mask_mod=lambda b, h, q, k: k <= q)
    with emulating() as gpu:
        counts = 1 + torch.ones(256, 256).tril()
        assert_differentiates(on_ck(pattern=BlockPattern.from_flex(flex)), q, k, v, counts)
    assert (executed(gpu, "buffer_atomic") > 0) == FUSES


@pytest.mark.full
def test_one_upstream_gradient_for_all_tokens():
    """With a token stride of 0, the rows past the end do not read as zeros."""
    q, k, v = (x[0].transpose(0, 1).requires_grad_() for x in random_qkv(1000, 256, heads=(1, 1)))
    upstream = q[:1].detach().expand_as(q)
    with emulating():
        out = range_attn(q, k, v, [(0, 1000)], [(0, 256)], backend="ck")
        found, expected = (
            torch.autograd.grad(out, (q, k, v), x, retain_graph=True)
            for x in (upstream, upstream.contiguous())
        )
    torch.testing.assert_close(found, expected)


@pytest.mark.full
@pytest.mark.parametrize("deterministic", [False, True])
def test_tokens_more_than_four_gigabytes_apart(deterministic):
    near = random_qkv(270, heads=(1, 1))
    memory = torch.empty(270, 2**23 - 2, dtype=torch.float16)  # hardly any of it is touched
    far = [memory[None, None, :, 64 * i : 64 * i + 64].copy_(x) for i, x in enumerate(near)]
    with emulating(deterministic):
        found, expected = (results_of(on_ck(topk=1.0), x) for x in (far, near))
    torch.testing.assert_close(found, expected)


def test_a_query_that_is_not_finite_shows_in_all_that_it_reaches():
    q, k, v = (x.clone() for x in random_qkv(256, 512, heads=(1, 1)))
    q[0, 0, 5, 3] = math.nan
    with emulating():
        dq, dk, dv = results_of(on_ck(pattern=pattern_of(SHARED[:2])), (q, k, v))[2:]
    assert dq[0, 0].isnan().any(1).nonzero().tolist() == [[5]]
    assert all(x[0, 0, :384].isnan().all() and x[0, 0, 384:].isfinite().all() for x in (dk, dv))


@pytest.mark.parametrize("masks", ["none", "boxes", "bitmasks"])
def test_the_trial_passes(masks):
    with emulating():
        outcome = BackwardTrial(torch.float16, 64, element_masks=masks).run(torch.device("cpu"))
    assert outcome.fault is None and outcome.error > 0


@pytest.mark.parametrize(
    ("dtype", "head_dim", "block", "may_fuse", "softcap", "masks"),
    [
        (torch.bfloat16, 128, (128, 128), False, False, "bitmasks"),
        pytest.param(torch.bfloat16, 128, (128, 128), True, True, "boxes", marks=pytest.mark.full),
        pytest.param(torch.float16, 64, (64, 64), True, False, "none", marks=pytest.mark.full),
    ],
)
def test_gfx950_runs_its_own_instructions(dtype, head_dim, block, may_fuse, softcap, masks):
    """The trial has a causal mask, padding that holds NaN, and ragged ends."""
    trial = BackwardTrial(dtype, head_dim, block, may_fuse, softcap, masks)
    with emulating(arch="gfx950") as gpu:
        outcome = trial.run(torch.device("cpu"))
    assert outcome.fault is None and outcome.error > 0
    shapes = {name.split("_")[3] for name in instructions(gpu) if name.startswith("v_mfma")}
    assert shapes == ({"32x32x16", "16x16x32"} if may_fuse else {"32x32x16"})
    assert executed(gpu, "ds_read_b64_tr_b16") > 0


@pytest.mark.full
@pytest.mark.parametrize("broken", [None, 0, 1, 2], ids=["sound", "dq", "dk", "dv"])
def test_auto_leaves_a_faulty_kernel_to_triton(broken, notices, monkeypatch):
    run = BackwardLaunches.run

    def faulty(self, problem, results, workspace):
        run(self, problem, results, workspace)
        if broken is not None:
            results[broken][0, 0, 7] = 0

    monkeypatch.setattr(BackwardLaunches, "run", faulty)
    q, k, v = random_qkv(128)
    function = functools.partial(attn, pattern=pattern_of([[1]]), return_lse=True)
    with emulating() as gpu:
        assert_differentiates(function, q, k, v, torch.ones(128, 128))
    assert (gpu.launches[-1].kernel == "block_bwd") == (broken is not None)
    assert ("disagree with the reference" in notices.text) == (broken is not None)


@pytest.mark.full
@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.parametrize(
    ("gradients", "tile", "softcap"),
    [("fused", FUSED_TILE, False), ("fused", FUSED_TILE, True), ("keys", 64, False)],
)
def test_the_fullest_instances_need_no_scratch(gradients, tile, softcap, arch):
    code_object = _build.build(BackwardSpec(gradients, "bf16", 128, tile, softcap), arch)
    assert CodeObject.parse(code_object).kernel().descriptor.scratch_bytes == 0


@functools.cache
def tile_timing(arch, gradients, softcap=0):
    """The kernel's timing, and its cycles for each of the tiles that a list of 16 blocks gives."""
    blocks = {"fused": (16, 2), "keys": (16, 1), "queries": (1, 16)}[gradients]
    q, k, v = random_qkv(*(128 * n for n in blocks), heads=(1, 1), dim=128, dtype=torch.bfloat16)
    with emulating(gradients != "fused", arch, timed=lambda kernel: gradients in kernel) as gpu:
        results_of(over_blocks(torch.ones(blocks), softcap), (q, k, v))
    (timing,) = (launch.timing for launch in gpu.launches if launch.timing)
    return timing, timing.cycles / math.prod(blocks)


@pytest.mark.full
@pytest.mark.parametrize(
    ("arch", "gradients", "most_cycles"),
    [
        ("gfx942", "fused", 13700),
        ("gfx942", "keys", 10000),
        ("gfx942", "queries", 7300),
        ("gfx950", "keys", 5100),
        ("gfx950", "queries", 4000),
    ],
)
def test_modelled_cycles_of_a_tile(arch, gradients, most_cycles):
    """AMD's assembly takes 15824 with 32-bit atomics, and Triton's two kernels 21150 and 17804.

    On gfx950 the assembly takes 11837.
    """
    timing, cycles = tile_timing(arch, gradients)
    assert cycles < most_cycles and timing.mfma_busy > 0.75


@pytest.mark.full
def test_on_gfx950_only_atomics_bound_the_fused_kernel():
    requests = 128 * 128 * 4 // ATOMIC_REQUEST_BYTES // 2  # two tiles share them
    _, cycles = tile_timing("gfx950", "fused", softcap=50)
    assert cycles < 1.03 * requests * ATOMIC_REQUEST_CYCLES


@pytest.mark.full
@pytest.mark.parametrize("gradients", ["keys", "queries"])
def test_on_gfx950_slabs_go_straight_to_lds_and_leave_it_without_conflicts(gradients):
    timing, _ = tile_timing("gfx950", gradients)
    in_lds = [each for each in timing._profile if each.bank_cycles]
    assert {(each.instruction.mnemonic, each.bank_cycles) for each in in_lds} == {
        ("buffer_load_dwordx4", 8),  # 128 bytes a cycle in, and 256 out
        ("ds_read_b128", 4),
        ("ds_read_b64_tr_b16", 2),
        *([("buffer_load_dword", 2)] if gradients == "keys" else []),
    }
