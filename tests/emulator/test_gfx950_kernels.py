"""A cover of both back ends on gfx950. `doctor --check --emulate gfx950` runs all of CK's."""

import functools
import math

import pytest
import torch
import triton
import triton.language as tl
from snippets import pointer
from support import assert_attends, assert_selects, random_qkv
from support.gradients import assert_differentiates
from triton.backends.compiler import GPUTarget

import sparge_rocm
from sparge_rocm import SpargeConfig, reference
from sparge_rocm.backends.triton.internals import compile_for
from sparge_rocm.cli._check import trials_for
from sparge_rocm.codegen._attention import AttentionSpec, LutSpec, VarlenSpec
from sparge_rocm.codegen._backward import FUSED_TILE, BackwardSpec
from sparge_rocm.codegen._build import compile_source
from sparge_rocm.codegen._gather import GatherSpec
from sparge_rocm.emulator import emulate


@pytest.fixture
def gpu():
    with emulate("gfx950") as gpu:
        yield gpu
    assert gpu.findings == []


def executed(gpu):
    return {name for launch in gpu.launches for name in launch.instructions}


@pytest.mark.default_cases(r"backward|lut|gather")
@pytest.mark.parametrize(
    "spec",
    [
        AttentionSpec("vsa", "bf16", 128, 256, True, "warp", "int8_fp8", fill=True),
        BackwardSpec("fused", "bf16", 128, FUSED_TILE, False),
        LutSpec("bitmasks", "bf16", 128, 128, 128),
        GatherSpec("bf16", 576, 32, True, "fnuz"),
        VarlenSpec("bf16", 128),
    ],
    ids=lambda spec: spec.name,
)
def test_an_instance_of_each_ck_family_passes_its_trial(spec, gpu):
    trial = next(trial for trial in trials_for([spec]) if spec in trial.specs())
    assert trial.run(torch.device("cpu")).fault is None
    assert spec.name in {launch.kernel for launch in gpu.launches}


@pytest.mark.default_cases("triton")
@pytest.mark.parametrize("backend", ["ck", "triton"])
def test_a_default_call_is_right_and_timed(backend):
    inputs = random_qkv(200, 640, dim=128, dtype=torch.bfloat16)
    with emulate("gfx950", timing=True) as gpu:
        pattern = sparge_rocm.predict(*inputs[:2], topk=0.4, backend=backend)
        result = sparge_rocm.attn(*inputs, topk=0.4, backend=backend, return_lse=True)
    assert gpu.findings == []
    assert 0 < gpu.launches[-1].timing.mfma_busy < 1
    assert_selects(pattern, *inputs[:2], topk=0.4)
    assert_attends(result, *inputs, chosen=pattern, topk=0.4)


def test_one_process_runs_the_same_call_on_both_chips():
    inputs = random_qkv(128, 256)
    for arch, mfma in (("gfx942", "32x32x8"), ("gfx950", "32x32x16")):
        with emulate(arch) as gpu:
            result = sparge_rocm.attn(*inputs, topk=1.0, backend="triton", return_lse=True)
        assert f"v_mfma_f32_{mfma}_f16" in executed(gpu)
        assert_attends(result, *inputs, topk=1.0)


def test_tritons_backward_pass(gpu):
    attend = functools.partial(sparge_rocm.attn, topk=1.0, backend="triton", return_lse=True)
    assert_differentiates(attend, *random_qkv(128, 256), torch.ones(128, 256))


@pytest.mark.parametrize(
    ("arch", "instructions"),
    [
        ("gfx950", {"v_mfma_i32_32x32x32_i8", "v_cvt_scalef32_pk_fp8_f32"}),
        ("gfx942", {"v_mfma_i32_32x32x16_i8", "v_cvt_pk_fp8_f32"}),
    ],
    ids=["gfx950", "gfx942"],
)
def test_each_chip_gets_its_own_eight_bits_from_triton(arch, instructions):
    inputs = random_qkv(128, 256)
    config = SpargeConfig(topk=1.0, quant="int8_fp8", predictor="mean", fill=False)
    with emulate(arch) as gpu:
        out = sparge_rocm.attn(*inputs, config=config, backend="triton")
    assert gpu.findings == []
    expected, _ = reference.attn(*inputs, topk=1.0)
    assert (out - expected).abs().sum() <= 0.05 * expected.abs().sum()
    assert instructions <= executed(gpu)


# out = a b for row-major fp16 a [32, 16] and b [16, 32], as docs/internals/gfx950.md lays it out
WIDE_PRODUCT = """
template <class T, int N> using Vector = T __attribute__((ext_vector_type(N)));
using Four = __fp16 __attribute__((vector_size(8)));
using Eight = Vector<_Float16, 8>;
#define LDS __attribute__((address_space(3)))
extern "C" __attribute__((global)) void product(const Eight* a, Eight* b, float* out) {
    __attribute__((shared, aligned(16))) _Float16 tile[16][32];
    const int lane = __builtin_amdgcn_workitem_id_x(), group = lane / 32;
    __builtin_amdgcn_global_load_lds(
        (__attribute__((address_space(1))) void*)(b + lane), (LDS void*)tile, 16, 0, 0);
    __builtin_amdgcn_s_waitcnt(0);
    struct { Four low, high; } column;
    const auto* corner = &tile[8 * group + lane % 16 / 4][lane % 32 / 16 * 16 + lane % 4 * 4];
    column.low = __builtin_amdgcn_ds_read_tr16_b64_v4f16((LDS Four*)corner);
    column.high = __builtin_amdgcn_ds_read_tr16_b64_v4f16((LDS Four*)(corner + 4 * 32));
    const auto sums = __builtin_amdgcn_mfma_f32_32x32x16_f16(
        a[lane % 32 * 2 + group], __builtin_bit_cast(Eight, column), Vector<float, 16>{}, 0, 0, 0);
    for (int r = 0; r < 16; ++r) {
        out[(r / 4 * 8 + 4 * group + r % 4) * 32 + lane % 32] = sums[r];
    }
    const unsigned own = __builtin_bit_cast(unsigned, float(sums[0]));
    const auto halves = __builtin_amdgcn_permlane32_swap(own, own, false, false);
    out[32 * 32 + lane] = __builtin_bit_cast(float, unsigned(halves[0])) +
                          __builtin_bit_cast(float, unsigned(halves[1]));
}
"""


def test_clangs_builtins_multiply_by_a_row_major_tile(gpu):
    a, b = torch.randint(-8, 8, (2, 32, 16), generator=torch.Generator().manual_seed(0)).half()
    b, out = b.view(16, 32), torch.full((34, 32), math.nan)
    with gpu.memory([a, b], [out]):
        code = compile_source("product", WIDE_PRODUCT, "gfx950")
        gpu.launch(code, "product", (1, 1, 1), 64, 0, [*map(pointer, (a, b, out))])
    expected = a.float() @ b.float()
    assert torch.equal(out[:32], expected)
    assert torch.equal(out[32:], (expected[0] + expected[4]).expand(2, 32))


def launch_triton(gpu, function, tensors, *constants):
    """The last tensor is written."""
    kernel = compile_for(
        GPUTarget("hip", "gfx950", 64), function, *tensors, *constants, num_warps=2
    )
    arguments = [*map(pointer, (*tensors, None, None))]
    with gpu.memory(tensors, tensors[-1:]):
        gpu.launch(
            kernel.asm["hsaco"], kernel.name, (1, 1, 1), 128, kernel.metadata.shared, arguments
        )


@triton.jit
def byte_product(a, b, out, N: tl.constexpr):
    cells = N * tl.arange(0, N)[:, None] + tl.arange(0, N)[None]
    tl.store(out + cells, tl.dot(tl.load(a + cells), tl.load(b + cells)))


def test_tritons_int8_product_agrees_with_the_emulators_transposing_read(gpu):
    a, b = torch.randint(-128, 128, (2, 64, 64), generator=torch.Generator().manual_seed(0))
    out = torch.zeros(64, 64, dtype=torch.int32)
    launch_triton(gpu, byte_product, (a.char(), b.char(), out), 64)
    assert torch.equal(out.long(), a @ b)
    assert "ds_read_b64_tr_b8" in executed(gpu)


@triton.jit
def scaled_product(
    a, a_scales, b, b_scales, out, N: tl.constexpr, K: tl.constexpr, BY_K: tl.constexpr
):
    """e4m3 [N, K] times e2m1 [K, N]. With BY_K that is stored transposed, and packed along K."""
    rows, blocks = tl.arange(0, N)[:, None], tl.arange(0, K // 32)[None]
    if BY_K:
        right = tl.load(b + rows * (K // 2) + tl.arange(0, K // 2)[None]).T
    else:
        right = tl.load(b + tl.arange(0, K)[:, None] * (N // 2) + tl.arange(0, N // 2)[None])
    product = tl.dot_scaled(
        tl.load(a + rows * K + tl.arange(0, K)[None]),
        tl.load(a_scales + rows * (K // 32) + blocks),
        "e4m3",
        right,
        tl.load(b_scales + rows * (K // 32) + blocks),
        "e2m1",
        rhs_k_pack=BY_K,
    )
    tl.store(out + rows * N + tl.arange(0, N)[None], product)


@pytest.mark.parametrize(("size", "by_k"), [(16, True), (32, False)])
def test_tritons_scaled_product_agrees_with_the_emulators_register_layout(size, by_k, gpu):
    depth, generator = 256, torch.Generator().manual_seed(0)
    a = torch.randn(size, depth, generator=generator).to(torch.float8_e4m3fn)
    nibbles = torch.randint(16, (size, depth), generator=generator)
    a_scales, b_scales = torch.randint(124, 130, (2, size, depth // 32), generator=generator).byte()
    stored, out = nibbles if by_k else nibbles.T, torch.full((size, size), math.nan)
    b = (stored[:, ::2] | stored[:, 1::2] << 4).byte().contiguous()
    tensors = a.view(torch.uint8), a_scales, b, b_scales, out
    launch_triton(gpu, scaled_product, tensors, size, depth, by_k)

    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    left, right = (
        values.double() * 2.0 ** (scales.double() - 127).repeat_interleave(32, 1)
        for values, scales in (
            (a, a_scales),
            (torch.cat([magnitudes, -magnitudes])[nibbles], b_scales),
        )
    )
    torch.testing.assert_close(out.double(), left @ right.T, atol=1e-3, rtol=1e-5)
    assert f"v_mfma_scale_f32_{size}x{size}x{2048 // size}_f8f6f4" in executed(gpu)
    assert ("ds_read_b64_tr_b4" in executed(gpu)) != by_k
