"""The CK gather kernels: what the tests that all back ends share do not reach."""

import math
import random

import pytest
import torch
from support.chip import ARCH, emulate, emulate_with, multiply_adds
from support.compiling import missed_on_triton_3_9
from support.indices import assert_attends_densely, counts_of, unruly_rows
from support.key_index import random_index
from support.ops import attend_index
from support.runners import Runner

from sparge_rocm import index_attn, sparse_mla
from sparge_rocm._core.device import Chip
from sparge_rocm._core.key_index import KeyIndex
from sparge_rocm._core.options import GatherOptions, TileConfig
from sparge_rocm._core.problem import GatherProblem
from sparge_rocm.backends import dispatch
from sparge_rocm.backends.ck.trials.gather_fwd import GatherTrial, trials_for
from sparge_rocm.cli._call_timing import time_call
from sparge_rocm.codegen import _build, _gather
from sparge_rocm.codegen._code_object import CodeObject
from sparge_rocm.codegen._gather import CombineSpec, GatherSpec
from sparge_rocm.emulator._device import Controls

CK = Runner("ck", "emulator")
CPU = torch.device("cpu")
# The dtype changes only the MFMA and the rounding, which the shared tests cover in fp16.
BF16 = [spec for spec in _gather.instances() if spec.dtype == "bf16"]
BF16 = [spec for spec in BF16 if getattr(spec, "cache", "none") == "none"]
# A cache changes only how keys are read. These have each form, format and pipeline.
FP8 = [
    GatherSpec("bf16", 576, 32, True, "fnuz"),
    GatherSpec("bf16", 576, 16, True, "fn"),
    GatherSpec("bf16", 576, 16, True, "fnuz", "pe16"),
    GatherSpec("bf16", 576, 16, True, "fnuz", "rows"),
    GatherSpec("fp16", 128, 32, False, "fn"),
]
LATENT, TALL = GatherSpec("bf16", 576, 32, latent=True), GatherSpec("bf16", 128, 128)


def operands(tokens, heads, dim, value_dim=None, seed=0):
    """[T, H, D], with a v that is part of k if both are wide enough for the latent form."""
    generator = torch.Generator().manual_seed(seed)
    shapes = (tokens[0], heads[0], dim), (tokens[1], heads[1], dim)
    q, k, v = (
        torch.randn(shape, generator=generator).bfloat16()
        for shape in (*shapes, (*shapes[1][:2], value_dim or dim))
    )
    return q, k, k[..., :512] if v.shape[2] >= 512 else v


def assert_attends(results, q, k, v, counts):
    out, lse, *qkv = (x.transpose(0, 1)[None] for x in (*results, q, k, v))
    assert_attends_densely((out, lse), *qkv, counts)


def check(q, k, v, indices, controls=Controls()):  # noqa: B008
    with emulate_with(controls) as gpu:
        results = index_attn(q, k, v, indices, backend="ck", return_lse=True)
    assert gpu.findings == []
    counts = counts_of(indices, len(k)).transpose(0, 1)
    assert_attends(results, q, k, v, counts.repeat_interleave(q.shape[1] // len(counts), 0))
    return gpu.launches


@pytest.mark.default_cases(r"d64_r16|d128_r128|d576_r32_latent$")
@pytest.mark.parametrize("trial", trials_for(BF16 + FP8), ids=lambda trial: trial.specs()[-1].name)
def test_each_instance_passes_its_trial_without_scratch(trial):
    with CK.active():
        assert trial.run(CPU).fault is None
    for spec in trial.specs():
        assert CodeObject.parse(_build.build(spec, ARCH)).kernel().scratch_bytes == 0


@pytest.mark.full
@pytest.mark.parametrize(
    "spec", [LATENT, TALL, FP8[0], CombineSpec("bf16")], ids=lambda spec: spec.name
)
def test_gfx950_builds_without_scratch(spec):
    assert CodeObject.parse(_build.build(spec, "gfx950")).kernel().scratch_bytes == 0


@pytest.mark.default_cases("d64")
@pytest.mark.parametrize(
    ("heads", "dim", "value_dim", "name"),
    [
        ((16, 1), 8, 64, "d64_r16"),
        ((34, 2), 64, 8, "d64_r32"),
        ((3, 3), 72, 120, "d128_r16"),
        ((130, 1), 128, 128, "d128_r32"),
        ((200, 2), 104, 88, "d128_r128"),
        ((5, 1), 136, 128, "d192_r32"),
        ((70, 1), 200, 136, "d256_r32"),
        ((8, 1), 512, 512, "d576_r16_latent"),
        ((40, 1), 520, 512, "d576_r32_latent"),
        ((9, 1), 568, 264, "d576_r32"),
    ],
    ids=str,
)
def test_heads_that_fill_only_part_of_an_instance(heads, dim, value_dim, name):
    """The emulator finds any read past a head's last channel."""
    q, k, v = operands((2, 300), heads, dim, value_dim)
    (launch,) = check(q, k, v, unruly_rows((2, heads[1], 330), 300, seed=1, dtype=torch.int32))
    assert launch.kernel == f"sparge_gather_bf16_{name}"


@pytest.mark.default_cases(r"^128-1|^32-4")
@pytest.mark.parametrize(
    ("queries", "group", "dim", "run", "masks", "splits"),
    [
        (128, 1, 128, 3, "boxes", 1),
        (40, 3, 128, 64, "boxes", 2),
        (32, 4, 128, 1, "bits", 1),
        (32, 1, 256, 1, "bits", 3),
        (5, 7, 576, 100, "boxes", 1),
        (64, 4, 128, 8, None, 2),
    ],
    ids=str,
)
def test_ragged_lists_with_masks_and_splits(queries, group, dim, run, masks, splits):
    index, counts = random_index(3, 2 * queries + 4, 333, queries, run, masks, 400 // run)
    q, k, v = operands(counts.shape, (group, 1), dim)
    unseen = ~counts.any(0)[:, None, None]
    keys = k.masked_fill(unseen, math.nan)
    values = keys[..., :512] if dim == 576 else v.masked_fill(unseen, math.nan)
    with CK.active():
        results = attend_index(q, keys, values, index, "ck", tile=TileConfig(num_splits=splits))
    assert_attends(results, q, k, v, counts)


@pytest.mark.default_cases(r"32-576|128-128")
@pytest.mark.parametrize(("heads", "dim"), [(32, 576), (16, 576), (32, 256), (128, 128)], ids=str)
@pytest.mark.parametrize("size", [10.0, 1e4, 1e12, math.nan])
def test_a_late_key_far_above_the_others_in_any_waves_share(heads, dim, size):
    """Each query has one such key, at another place in a tile, and for one head only."""
    places = [70, 85, 100, 127]
    q, k, v = operands((len(places), 200), (heads, 1), dim)
    rows = list(enumerate(random.Random(0).sample(range(heads), len(places))))
    q[..., -4:], k[..., -4:] = 0, 0
    for (query, head), place in zip(rows, places, strict=True):
        q[query, head, query - 4], k[place, 0, query - 4] = size, 40
    indices = torch.arange(200).repeat(len(places), 1, 1)
    if not math.isnan(size):
        check(q, k, v, indices)
        return
    with CK.active():
        out, lse = index_attn(q, k, v, indices, backend="ck", return_lse=True)
    assert lse.isnan().nonzero().tolist() == [list(row) for row in rows]
    assert torch.equal(out.isnan(), lse.isnan()[..., None].expand(out.shape))


def test_few_queries_split_their_lists_and_many_do_not():
    q, k, v = operands((2, 1100), (16, 1), 576)
    indices = torch.stack([torch.arange(1100), torch.arange(1100) - 900])[:, None]
    attend, combine = check(q, k, v, indices)
    assert (attend.grid[0], combine.kernel) == (2 * 4, "sparge_combine_bf16")
    (attend,) = check(q, k, v, indices, Controls(chip=Chip(xcds=1, compute_units=1)))
    assert attend.grid[0] == 2


def test_skipped_entries_cost_no_products_and_the_latent_form_is_loaded_once():
    q, k, v = operands((1, 128), (32, 1), 576)
    listed = torch.arange(128).view(1, 1, -1)
    padded = torch.stack([listed, -torch.ones_like(listed), listed + 128], 3).flatten(2)
    share = {"gfx942": 144, "gfx950": 160}[ARCH]  # a wave's channels of K, in whole MFMAs
    for indices in (listed, padded):
        (launch,) = check(q, k, v, indices)
        assert multiply_adds(launch.instructions) == 32 * 128 * (4 * share + 512)
        rows = 32 + 128 + 32  # Q, K, and the tile that is requested after the last
        assert launch.instructions["global_load_dwordx4"] == rows * 512 * 2 // (64 * 16)


@pytest.mark.parametrize(("heads", "dim"), [(16, 576), (128, 128)], ids=str)
def test_keys_more_than_4_gib_apart(heads, dim):
    q, near, _ = operands((1, 600), (heads, 1), dim)
    far = torch.empty(600, 1, 2**22, dtype=q.dtype)[..., :dim]  # only touched pages take memory
    indices = torch.tensor([[[599, 0, 513, 256]]])
    far[indices[0, 0]] = near[indices[0, 0]]
    with CK.active():
        results = index_attn(q, far, far[..., :512], indices, backend="ck", return_lse=True)
    assert_attends(results, q, near, near[..., :512], counts_of(indices, 600)[:, 0])


def test_the_latent_form_with_positional_tensors_a_batch_and_a_causal_mask():
    q, k, _ = CK.qkv(3, 90, batch=2, heads=(16, 2), dim=576, dtype=torch.bfloat16)
    k[:, 1, :, 512:] = k[:, 0, :, 512:]
    indices, latent = unruly_rows((2, 3, 2, 100), 90, seed=2), k[..., :512]
    arguments = q[..., :512], latent, latent, indices, q[..., 512:], k[:, :1, :, 512:].clone()
    with CK.active():
        results = sparse_mla(*arguments, align="bottom_right", backend="ck", return_lse=True)
    counts = counts_of(indices, 90).transpose(1, 2).tril(90 - 3).repeat_interleave(8, 1)
    assert_attends_densely(results, q, k, latent, counts)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, k, v: (q.float(), k.float(), v.float()), "q has dtype torch.float32"),
        (lambda q, k, v: (q[..., :20], k[..., :20], v), "q has head size 20; use a multiple of 8"),
        (lambda q, k, v: (q, k, k), "576 for k, 576 for v; use at most 512"),
        (lambda q, k, v: (q[..., :64], k[..., 1:65], v[..., :64]), "k has an odd stride or"),
    ],
    ids=["dtype", "head size", "wide v", "alignment"],
)
def test_refusals(change, message):
    qkv = change(*operands((1, 9), (2, 1), 576))
    with emulate(), pytest.raises(NotImplementedError, match=message):
        index_attn(*qkv, torch.zeros(1, 1, 4, dtype=torch.int32), backend="ck")


@pytest.mark.parametrize(
    "given", [{"autotune": True}, {"kernel_configs": {"TILE_H": 1, "TILE_N": 4}}]
)
def test_tritons_tiles_are_refused(given):
    q, k, v = CK.qkv(1, 9)
    indices = torch.zeros(1, 1, 1, 4, dtype=torch.int32)
    with emulate(), pytest.raises(NotImplementedError, match=f"{next(iter(given))}.*omit it"):
        sparse_mla(q, k, v, indices, q, k[:, :1], backend="ck", **given)


def run_auto(controls):
    """The kernels of a first call and of a second."""
    q, k, v = operands((3, 50), (6, 2), 32, 16)
    indices, kernels = unruly_rows((3, 1, 70), 50, seed=0), []
    with emulate_with(controls) as gpu:
        for _ in range(2):
            results = index_attn(q, k, v, indices, return_lse=True)
            kernels.append([launch.kernel for launch in gpu.launches])
            gpu.launches.clear()
    assert_attends(results, q, k, v, counts_of(indices, 50)[:, 0])
    return kernels


def test_auto_checks_an_instance_once(notices):
    random_state, name = torch.get_rng_state(), "sparge_gather_bf16_d64_r16"
    assert run_auto(Controls()) == [[name, name], [name]]
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not notices.records


@pytest.mark.parametrize(
    ("heads", "dims", "keys", "backend"),
    [
        (8, (128, 64, 128), 2048, "triton"),
        (8, (128, 64, 128), 8192, "ck"),
        (16, (128, 64, 128), 2048, "ck"),
        (16, (136, 8, 64), 4096, "triton"),
        (16, (192, 64, 256), 4096, "ck"),
    ],
    ids=str,
)
def test_auto_leaves_to_triton_what_that_models_faster(heads, dims, keys, backend, notices):
    q, q_pe = (torch.empty(1, heads, 256, dim).bfloat16() for dim in dims[:2])
    k, k_pe, v = (torch.empty(1, 1, keys, dim).bfloat16() for dim in dims)
    index = KeyIndex(torch.empty(1, 256, 1, 2048, dtype=torch.int32))
    with emulate():
        problem = GatherProblem(q, k, v, q_pe, k_pe, index, GatherOptions("auto", 1.0))
        assert dispatch.backend_for("gather_fwd", problem) == backend
    assert not notices.records


def without(mnemonic):
    return Controls(edit=lambda at: "s_nop 0" if at.mnemonic.startswith(mnemonic) else at.text)


def test_auto_falls_back_from_a_bad_instance(notices):
    _, again = run_auto(without("v_mbcnt_hi"))
    assert again == ["gather_fwd"]
    assert ["disagree with the reference" in record.message for record in notices.records] == [True]


@pytest.mark.default_cases("exchange")
@pytest.mark.parametrize(
    ("trial", "mnemonic"),
    [
        (GatherTrial(LATENT), "ds_write_b64"),  # the weights that the waves trade
        (GatherTrial(LATENT, "bits"), "v_bfe_i32"),
        (GatherTrial(TALL, "boxes", capped=True), "v_rcp_f32"),
        (GatherTrial(GatherSpec("bf16", 64, 16), split=True), "global_store_dwordx2"),
        (GatherTrial(FP8[1]), "v_xor_b32"),  # which finds the zeros that have a sign
    ],
    ids=["exchange", "masks", "softcap", "combine", "fp8"],
)
def test_a_trial_notices_damage(trial, mnemonic):
    with emulate_with(without(mnemonic)):
        assert trial.run(CPU).fault


@pytest.mark.default_cases("mla_128")
@pytest.mark.parametrize(
    ("call", "least_busy"),
    [("mla_128", 0.63), ("mla_16", 0.48), ("qsa", 0.48), ("sparse_load", 0.75)],
)
def test_the_matrix_pipes_are_busy(call, least_busy):
    timing = time_call(call, "ck")
    assert timing.findings == []
    assert timing.main.mfma_busy >= least_busy


@pytest.mark.full
@pytest.mark.parametrize("heads", [128, 16])
def test_widening_an_fp8_cache_adds_at_most_a_tenth(heads):
    plain, widened = (time_call(f"mla_{heads}{cache}", "ck") for cache in ("", "_fnuz"))
    assert widened.findings == []
    assert widened.cycles <= 1.1 * plain.cycles


@pytest.mark.full
@pytest.mark.parametrize(
    "call",
    [
        "mla_8",
        pytest.param("qsa", marks=missed_on_triton_3_9("Triton gains, and CK takes 0.55 of it")),
        "sparse_load",
    ],
)
def test_at_most_half_of_tritons_cycles(call):
    """That is why `auto` prefers these kernels."""
    assert time_call(call, "ck").cycles <= time_call(call, "triton").cycles / 2
