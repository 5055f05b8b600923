"""The emulator against kernels that this project did not write, whole and with faults put in."""

import pytest
import torch
from foreign_kernels import HEAD_DIM, amd_assembly
from support import assert_attends, random_qkv

from sparge_rocm import reference
from sparge_rocm.cli import _amd_assembly, _stock_dense
from sparge_rocm.codegen._attention import StockDenseSpec
from sparge_rocm.emulator import emulate
from sparge_rocm.emulator._assembly import Category
from sparge_rocm.emulator._device import Controls, emulate_with
from sparge_rocm.emulator._trace import by_category, load_overlaps, trace_of


def stock_ck(seq_q=128, seq_k=256, heads=1, **controls):
    inputs = random_qkv(seq_q, seq_k, heads=(heads, 1), dim=HEAD_DIM)
    with emulate_with(Controls(**controls)) as gpu:
        return gpu, _stock_dense.attend(gpu, StockDenseSpec(), *inputs), inputs


@pytest.fixture(scope="module")
def executed():
    """The distinct instructions that a wave of stock CK executes, in order."""
    gpu, _, _ = stock_ck(trace=True)
    return list(dict.fromkeys(trace_of(gpu.launches[0])))


def without(*removed):
    """An instruction gives way to one that does nothing but take a wait state."""
    addresses = {instruction.address for instruction in removed}
    gpu, _, _ = stock_ck(edit=lambda old: "s_nop 0" if old.address in addresses else old.text)
    return {finding.kind for finding in gpu.findings}


@pytest.mark.parametrize(
    ("name", "length", "heads"),
    [("fwd_hd128_bf16_rtne", 300, (2, 1)), ("fwd_hd128_bf16_causal_rtna", 512, (1, 1))],
)
def test_amds_assembly_attends(name, length, heads):
    q, k, v = random_qkv(length, heads=heads, dim=HEAD_DIM, dtype=torch.bfloat16)
    with emulate_with(Controls(allow_amd_practice=True)) as gpu:
        result = amd_assembly(gpu, name, q, k, v)
    assert gpu.findings == []
    assert_attends(result, q, k, v, is_causal="causal" in name, topk=1.0)


@pytest.mark.parametrize(
    ("name", "length", "heads", "kinds"),
    [
        ("fwd_hd128_bf16", 300, (2, 1), set()),
        # It loads its second block's keys over some that it is still reading ahead.
        ("fwd_hd128_bf16_causal", 512, (1, 1), {"LDS race"}),
    ],
)
def test_amds_gfx950_assembly_attends(name, length, heads, kinds):
    q, k, v = random_qkv(length, heads=heads, dim=HEAD_DIM, dtype=torch.bfloat16)
    with emulate_with(Controls(arch="gfx950", allow_amd_practice=True)) as gpu:
        result = amd_assembly(gpu, name, q, k, v)
    assert {finding.kind for finding in gpu.findings} == kinds
    assert {"v_mfma_f32_32x32x16_bf16", "ds_read_b64_tr_b16"} <= set(gpu.launches[0].instructions)
    assert_attends(result, q, k, v, is_causal="causal" in name, topk=1.0)


def test_amds_assembly_breaks_only_llvms_stricter_hazard_rules():
    inputs = random_qkv(256, dim=HEAD_DIM, dtype=torch.bfloat16)
    with emulate("gfx942") as gpu:
        amd_assembly(gpu, "fwd_hd128_bf16_rtne", *inputs)
    assert {finding.kind for finding in gpu.findings} == {"hazard"}


def assert_within_bf16(result, exact):
    """Two roundings of the largest element."""
    assert (result - exact).abs().max() <= 2 * 2**-8 * exact.abs().max()


@pytest.mark.parametrize("atomic_bits", [32, 16])
@pytest.mark.parametrize(("arch", "kinds"), [("gfx942", {"LDS race"}), ("gfx950", set())])
def test_amds_backward_pass_differentiates(arch, kinds, atomic_bits):
    operands = random_qkv(320, dim=HEAD_DIM, dtype=torch.bfloat16)  # the second workgroup is ragged
    d_out = operands[2].flip(2)
    q, k, v = (x.double().requires_grad_() for x in operands)
    scores = q @ k.mT * HEAD_DIM**-0.5
    out = scores.softmax(3) @ v
    row_terms = scores.logsumexp(3).float(), (out * d_out).sum(3).float()
    with emulate_with(Controls(arch=arch, allow_amd_practice=True)) as gpu:
        gradients = [*_amd_assembly.amd_backward(gpu, atomic_bits, operands, d_out, *row_terms)]
        if (arch, atomic_bits) == ("gfx950", 16):
            gradients[0] = _amd_assembly.amd_ordered_dq(gpu, gradients[0])
    assert {finding.kind for finding in gpu.findings} <= kinds  # waits that it leaves out
    for ours, exact in zip(gradients, torch.autograd.grad(out, (q, k, v), d_out), strict=True):
        assert_within_bf16(ours, exact)


@pytest.mark.parametrize("heads", _amd_assembly.LATENT_HEADS)
def test_amds_mla_attends(heads):
    generator = torch.Generator().manual_seed(0)
    q, kv = (torch.randn(*n, 576, generator=generator).bfloat16() for n in ((2, heads), (300,)))
    pages = torch.randperm(300, generator=generator)[:200].view(2, 100)
    with emulate_with(Controls(allow_amd_practice=True)) as gpu:
        out = _amd_assembly.amd_mla(gpu, q, kv, pages.int(), 0.04)
    assert {finding.kind for finding in gpu.findings} <= {"LDS race", "missing wait"}
    keys = kv[pages].double()
    assert_within_bf16(out, (q.double() @ keys.mT * 0.04).softmax(2) @ keys[..., :512])


def test_stock_ck_attends():
    gpu, out, inputs = stock_ck(200, 384, heads=2)
    assert gpu.findings == []
    expected, _ = reference.attn(*inputs, topk=1.0)
    assert (out - expected).abs().max() <= reference.tolerance(*inputs, topk=1.0)


def test_a_tile_of_stock_ck_is_counted_by_category():
    longer, shorter = (stock_ck(seq_k=keys)[0].launches[0].instructions for keys in (384, 256))
    tile = by_category(longer - shorter)
    flops, flops_per_mfma = 2 * 128 * 128 * HEAD_DIM, 32 * 32 * 8
    assert tile[Category.MFMA] == flops // flops_per_mfma
    assert (tile[Category.BARRIER], tile.total()) == (32, 3072)


def test_the_trace_shows_stock_cks_prefetch():
    def overlaps(edit=None):
        gpu, _, _ = stock_ck(trace=True, edit=edit)
        return [overlap.mfmas for overlap in load_overlaps(trace_of(gpu.launches[0], wave=3))]

    eager = overlaps(lambda old: "s_waitcnt vmcnt(0)" if old.category is Category.LDS else old.text)
    assert sum(overlaps()) > 4 * sum(eager)
    assert len(overlaps()) == len(eager) > 0


def test_every_removed_barrier_is_found(executed):
    barriers = [each for each in executed if each.mnemonic == "s_barrier"]
    assert len(barriers) >= 8
    assert [each.address for each in barriers if "LDS race" not in without(each)] == []


def unnoticed(waits):
    return [each for each in waits if not without(each) & {"missing wait", "LDS race"}]


def test_removed_memory_waits_are_found(executed):
    waits = [each for each in executed if "vmcnt" in each.text]
    # The second wait also covers the first one's loads, and only s_endpgm follows the last.
    assert unnoticed(waits) == [waits[0], waits[-1]]


def test_removed_lds_waits_are_found(executed):
    waits = [each for each in executed if "lgkmcnt" in each.text]
    assert len(waits) >= 12
    assert unnoticed(waits[:: -(-len(waits) // 12)]) == []


def test_a_shortened_nop_is_found(executed):
    nops = [each for each in executed if each.mnemonic == "s_nop" and each.text != "s_nop 0"]
    assert nops
    assert [each.address for each in nops if without(each) != {"hazard"}] == []


def test_a_kernel_that_is_told_of_too_many_keys_reads_out_of_bounds():
    q, k, v = random_qkv(128, 256, dim=HEAD_DIM)
    with emulate("gfx942") as gpu:
        _stock_dense.attend(gpu, StockDenseSpec(), q, k, v[:, :, :255])
    assert {finding.kind for finding in gpu.findings} == {"out of bounds"}
