"""The Triton kernels compile for Radeons without scratch, and the tiles chosen for that are right.

The emulator runs no Radeon code. So the results are checked in gfx942's, with a Radeon's tiles.
"""

import contextlib
import functools

import pytest
import test_fp8_cache as fp8_caches
import test_qsa_select as indexer
import test_sparse_mla as mla
import torch
from support import clustered_qkv, key_padding, random_pattern, random_qkv, relative_l1
from support.assertions import assert_attends
from support.compiling import on_target
from support.gradients import assert_differentiates
from support.indices import counts_of, unruly_rows
from support.key_index import random_index
from support.plans import planning_afresh
from support.runners import Runner
from support.triton_calls import CALLS, assert_no_scratch, full, infer
from support.varlen import Batch, run
from test_gather import check as check_index
from test_regroup import spread_within_blocks
from torch.nn.attention.flex_attention import create_block_mask
from triton.backends.compiler import GPUTarget

import sparge_rocm
from sparge_rocm import BlockPattern, SpargeConfig, reference
from sparge_rocm.backends.triton import device, qsa_select
from sparge_rocm.emulator import emulate

RDNA3, RDNA4 = (GPUTarget("hip", arch, 32) for arch in ("gfx1100", "gfx1201"))
QUICK = {(RDNA3, "train-128"), (RDNA4, "index-latent-576")}


@pytest.mark.parametrize(
    ("target", "call"),
    [
        case if case in QUICK else full(*case)
        for case in ((target, call) for target in (RDNA3, RDNA4) for call in CALLS)
        if case[0] == RDNA4 or not case[1].startswith("attn-fp8")
    ],
    ids=lambda x: getattr(x, "arch", x),
)
def test_kernels_use_wmma_no_scratch_and_at_most_64_kib_of_lds(target, call):
    with on_target(target) as kernels:
        CALLS[call]()
    assert any("v_wmma" in kernel.asm["amdgcn"] for kernel in kernels.values())
    if call.startswith("attn-fp8"):
        assert "v_wmma_f32_16x16x16_fp8_fp8" in kernels["block_fwd"].asm["amdgcn"]
    assert_no_scratch(kernels)
    assert max(kernel.metadata.shared for kernel in kernels.values()) <= 64 * 1024


def test_rdna3_refuses_fp8_products():
    with on_target(RDNA3), pytest.raises(NotImplementedError, match=r"gfx1100 lacks.*'int8'"):
        CALLS["attn-fp8-128"]()


def test_pv_skip_is_refused_where_a_tile_of_v_would_spill():
    with on_target(RDNA4), pytest.raises(NotImplementedError, match=r"200.*multiples of 16"):
        infer(200, pv_skip="block")


class Borrowing(Runner):
    """Wait states are those of gfx942's code for these tiles, which no GPU gets."""

    @contextlib.contextmanager
    def active(self):
        with emulate("gfx942") as gpu:
            yield
        assert [finding for finding in gpu.findings if finding.kind != "hazard"] == []


@pytest.fixture
def radeon(request, monkeypatch):
    """A runner with the tiles of RDNA 3, or of the target that the test gives it."""
    chosen, simulated = device.Device(getattr(request, "param", RDNA3)), device._Simulated

    class WithItsTiles(simulated):
        def __init__(self, gpu):
            super().__init__(gpu)
            for name in ("is_radeon", "is_rdna4", "is_instinct"):
                setattr(self, name, getattr(chosen, name))

        def compile(self, *arguments, num_warps=4, **options):
            """Waves are twice as wide here, and so many would not fit."""
            return super().compile(*arguments, num_warps=min(num_warps, 4), **options)

    monkeypatch.setattr(device, "_Simulated", WithItsTiles)
    with planning_afresh():
        yield Borrowing("triton", "emulator")


@pytest.mark.full
@pytest.mark.parametrize(
    ("radeon", "dim", "dim_v"),
    [(RDNA3, 136, 128), *((RDNA3, dim, dim) for dim in (64, 72, 128)), (RDNA4, 256, 256)],
    indirect=["radeon"],
)
def test_it_probes_and_fills_as_the_reference_does(radeon, dim, dim_v):
    q, k, v = random_qkv(140, 700, dim=dim, heads=(2, 1))
    mask = key_padding(k, (3, 690))
    k = k.masked_fill(~mask.mT, torch.nan)
    radeon.check(q, k, v[..., :dim_v], attn_mask=mask, topk=0.3)


@pytest.mark.full
@pytest.mark.parametrize("dim", [128, 256])
def test_it_regroups_and_surveys_as_the_reference_does(radeon, dim):
    q, k, v = clustered_qkv(300, 1100, dim=dim)
    config = SpargeConfig(regroup=True, fidelity=0.7)
    radeon.check(q, k, v, config=config)
    ours, theirs = (f(q, k, config=config).orders for f in (radeon.predict, reference.predict))
    for x, *orders in zip((q, k), ours, theirs, strict=True):
        found, best = (spread_within_blocks(x, order, 32) for order in orders)
        assert found <= 1.05 * best

    places = torch.randn(30, dim, generator=torch.Generator().manual_seed(0))
    local = places.repeat_interleave(30, 0).half()[None, None]
    for order in radeon.predict(local, local, config=config).orders:
        assert order[0, 0].tolist() == list(range(900))


@pytest.mark.full
@pytest.mark.parametrize(("dim", "voters"), [(64, 128), (128, 64), (256, 16)])
def test_so_many_rows_vote_on_pv_skip(radeon, dim, voters):
    q, k, v = random_qkv(140, 400, dim=dim)
    q[..., :2], k[..., :2] = 0, 0
    q[..., 0], q[:, :, 40:44, 1] = dim**0.5, dim**0.5
    k[:, :, 128:384, 0], k[:, :, 256:384, 1] = -8, 8
    v[:, :, 128:384] += 500
    config = SpargeConfig(pv_skip="warp", pv_threshold=6.0)
    options = {"config": config, "pattern": random_pattern(q, k, 1.0)}
    assert_attends(radeon.attn(q, k, v, **options), q, k, v, warp_rows=voters, **options)


@pytest.mark.full
@pytest.mark.parametrize(
    ("dim", "quant", "bound"), [(72, "int8", 0.02), (128, "int8", 0.02), (128, "int8_fp8", 0.05)]
)
def test_eight_bits(radeon, dim, quant, bound):
    q, k, v = random_qkv(140, 700, dim=dim)
    options = {"config": SpargeConfig(topk=0.3, quant=quant)}
    expected, _ = reference.attn(q, k, v, chosen=radeon.predict(q, k, **options), **options)
    assert relative_l1(radeon.attn(q, k, v, **options)[0], expected) <= bound


@pytest.mark.full
@pytest.mark.parametrize("layout", ["packed", "paged"])
def test_a_ragged_batch_on_an_fp8_cache(radeon, layout):
    batch = Batch([(1, 70), (140, 700), (5, 0)], dim=128).to_fp8(torch.float8_e4m3fn, 0.5, 0.25)
    options = {"is_causal": True, "config": SpargeConfig(topk=0.3, min_tokens=0)}
    batch.check(radeon, run(radeon, getattr(batch, layout)(), **options), **options)


@pytest.mark.parametrize(
    ("radeon", "dim", "dim_v"),
    [(RDNA3, 80, 64), full(RDNA3, 64, 64), full(RDNA3, 256, 256), full(RDNA4, 128, 128)],
    indirect=["radeon"],
)
def test_both_passes_honour_a_bitmask(radeon, dim, dim_v):
    q, k, v = random_qkv(100, 200, dim=dim, heads=(2, 1))
    seen = torch.rand(100, 200, generator=torch.Generator().manual_seed(0)) < 0.5
    blocks = create_block_mask(lambda b, h, i, j: seen[i, j], 1, 1, 100, 200, device="cpu")
    radeon.differentiates(q, k, v[..., :dim_v], seen, pattern=BlockPattern.from_flex(blocks))


@pytest.mark.parametrize(
    ("dim", "masks", "options"),
    [
        (136, "boxes", {"softcap": 2.0}),
        full(100, "bits", {"deterministic": True}),
        full(520, None, {}),
    ],
    ids=str,
)
def test_ragged_lists_in_both_passes(radeon, dim, masks, options):
    index, counts = random_index(0, 24, 100, 10, 1 if masks == "bits" else 3, masks, 14)
    check_index(radeon, index, counts, (2, 1), dim, **options)


@pytest.mark.full
@pytest.mark.parametrize(
    ("radeon", "heads", "dim", "dim_v"),
    [(RDNA3, 40, 576, 512), (RDNA3, 70, 128, 128), (RDNA4, 40, 256, 256)],
    indirect=["radeon"],
)
def test_latent_lists_in_both_passes(radeon, heads, dim, dim_v):
    q, k, _ = (x[0].transpose(0, 1) for x in random_qkv(2, 60, dim=dim, heads=(heads, 1)))
    indices = unruly_rows((2, 1, 40), 60, seed=0)
    counts = counts_of(indices, 60).transpose(0, 1)
    attend = functools.partial(
        sparge_rocm.index_attn, indices=indices, backend="triton", return_lse=True
    )
    with radeon.active():
        assert_differentiates(attend, q, k, k[..., :dim_v], counts, packed=True)


@pytest.mark.full
@pytest.mark.parametrize(
    "test",
    [
        mla.test_gradients_of_all_five_operands,
        *(
            functools.partial(
                fp8_caches.test_sparse_mla_decodes_a_batch_from_a_growing_cache, form=form
            )
            for form in ("fp8 kpe", "16-bit kpe", "rows")
        ),
    ],
    ids=["gradients", "fp8 kpe", "16-bit kpe", "rows"],
)
def test_positional_channels(radeon, test):
    test(radeon)


@pytest.mark.full
@pytest.mark.parametrize("most_scores", [qsa_select.MAX_SCORES, 1000])
def test_the_indexer_ranks_its_blocks(radeon, most_scores, monkeypatch):
    """Its heads are narrow, so they are made to take two steps."""
    monkeypatch.setattr(device.Device, "depth", lambda *_: 16)
    monkeypatch.setattr(qsa_select, "MAX_SCORES", most_scores)
    indexer.test_the_kernels_rank_long_rows_as_a_stable_sort_does(radeon, levels=40)
