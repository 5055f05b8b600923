"""`index_attn` and `sparse_mla` on fp8 caches, against dense attention on what those stand for."""

import math

import pytest
import torch
from support.compiling import GFX942, SM90, assert_fit_gfx942, assert_fits_hopper, on_target
from support.indices import assert_attends_densely, counts_of, unruly_rows
from support.runners import Runner
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch.utils._python_dispatch import TorchDispatchMode

from sparge_rocm import index_attn, sparse_mla
from sparge_rocm.emulator import emulate

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
NAN_BYTE = {FN: 0xFF, FNUZ: 0x80}
TORCH = Runner("torch", "cpu")
QUERIES, KEYS, LISTED = 2, 150, 100
each_format = pytest.mark.parametrize("stored", [FN, FNUZ], ids=["fn", "fnuz"])


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def cache_of(stored, *shape, seed=1):
    """From subnormals and zeros of both signs up to the format's largest number."""
    largest = torch.finfo(stored).max
    return (noise(*shape, seed=seed) ** 5 * 4).clamp(-largest, largest).to(stored)


def lists(*shape, keys=KEYS):
    indices = unruly_rows((*shape, LISTED), keys, seed=3)
    return indices, counts_of(indices, keys)


def with_nan_where(unused, cache):
    return cache.view(torch.uint8).masked_fill(unused, NAN_BYTE[cache.dtype]).view(cache.dtype)


def ds_mla_rows(stored, *tokens):
    """The rows, and the keys that they stand for, in bf16."""
    latent, positional = cache_of(stored, *tokens, 512), noise(*tokens, 64, seed=4).bfloat16()
    scales = (noise(*tokens, 4, seed=5) / 2).exp() / 100
    rows = torch.cat([x.view(torch.uint8) for x in (latent, scales, positional)], -1)
    scaled = latent.float() * scales.repeat_interleave(128, -1)
    return rows.view(stored), torch.cat([scaled.bfloat16(), positional], -1)


def assert_attends(results, q, k, v, counts, k_scale=1.0, v_scale=1.0):
    """For [B, H, S, D] tensors. Every fp8 number exists in q's dtype, but no multiple need."""
    out, lse = (x.cpu() for x in results)
    k, v = k.to(q.dtype), v.to(q.dtype)
    group = q.shape[1] // k.shape[1]
    for head, (k_factor, v_factor) in enumerate(
        zip(
            *(torch.as_tensor(x).expand(k.shape[1]).tolist() for x in (k_scale, v_scale)),
            strict=True,
        )
    ):
        own, heads = slice(head, head + 1), slice(head * group, (head + 1) * group)
        assert math.frexp(v_factor)[0] == 0.5, "only a power of two leaves v exact"
        operands = q[:, heads], k[:, own], v[:, own] * v_factor, counts[:, own]
        scale = k_factor * q.shape[3] ** -0.5
        assert_attends_densely((out[:, heads], lse[:, heads]), *operands, scale)


def assert_attends_packed(results, q, k, v, counts, *scales):
    out, lse, *operands = (x.transpose(0, 1)[None] for x in (*results, q, k, v, counts))
    assert_attends((out, lse), *operands, *scales)


def run(runner, function, *arguments, **options):
    def moved(x):
        return x.to(runner.device) if torch.is_tensor(x) else x

    options = {name: moved(x) for name, x in options.items()}
    with runner.active():
        return function(*map(moved, arguments), backend=runner.backend, return_lse=True, **options)


def latent_attn(q, cache, indices, **options):
    return index_attn(q, cache, cache[..., :512], indices, **options)


def rows_attn(q, rows, indices, **options):
    return index_attn(q, rows, rows, indices, **options)


@pytest.mark.default_cases("fnuz")
@each_format
def test_a_latent_cache_with_any_kind_of_scale(runner, stored):
    q, cache = noise(QUERIES, 16, 576).bfloat16(), cache_of(stored, KEYS, 1, 576)
    indices, counts = lists(QUERIES, 1)
    poisoned = with_nan_where(~counts.any(0).T[..., None], cache)
    for k_scale, v_scale in ((0.013, torch.tensor(0.25)), (torch.tensor([0.02]), 2.0)):
        results = run(runner, latent_attn, q, poisoned, indices, k_scale=k_scale, v_scale=v_scale)
        assert_attends_packed(results, q, cache, cache[..., :512], counts, k_scale, v_scale)
    results = run(runner, latent_attn, q / 64, poisoned, indices)
    assert_attends_packed(results, q / 64, cache, cache[..., :512], counts)


@each_format
def test_separate_values_narrow_heads_and_a_scale_for_each_head(runner, stored):
    q = noise(QUERIES, 6, 104).half()
    k, v = cache_of(stored, KEYS, 2, 104), cache_of(stored, KEYS, 2, 72, seed=2)
    indices, counts = lists(QUERIES, 2)
    for stride in (32, 48):  # as of a layer's column in a table
        v_scale = torch.zeros(2, stride)[:, 0].copy_(torch.tensor([0.5, 4.0]))
        scales = {"k_scale": torch.tensor([0.01, 0.03]), "v_scale": v_scale}
        results = run(runner, index_attn, q, k, v, indices, **scales)
        assert_attends_packed(results, q, k, v, counts, *scales.values())


@each_format
def test_every_byte_of_a_value_comes_out_exactly(runner, stored):
    """Each query sees one key."""
    v = torch.arange(256, dtype=torch.uint8).view(2, 1, 128).view(stored)
    q, k = torch.zeros(2, 1, 128).half(), torch.zeros(2, 1, 128).to(stored)
    out, _ = run(runner, index_attn, q, k, v, torch.arange(2).view(2, 1, 1))
    numbers = ~v.float().isnan()
    assert torch.equal(out.cpu().float()[numbers], v.float()[numbers])
    assert out.cpu()[~numbers].isnan().all()


@pytest.mark.default_cases("emulator")
@pytest.mark.parametrize("byte", [3, 512, 600], ids=["latent", "scale", "positional"])
def test_fp8_ds_mla_rows_and_a_nan_in_each_of_their_parts(runner, byte):
    stored = FNUZ
    q, (rows, k) = noise(QUERIES, 16, 576).bfloat16(), ds_mla_rows(stored, KEYS, 1)
    indices, counts = lists(QUERIES, 1)
    rows = rows.view(torch.uint8).masked_fill(~counts.any(0).T[..., None], 0xFF).view(stored)
    results = run(runner, rows_attn, q, rows, indices)
    assert_attends_packed(results, q, k, k[..., :512], counts)

    key = ((counts[0, 0] > 0) & (counts[1, 0] == 0)).nonzero()[0, 0]
    rows.view(torch.uint8)[key, 0, byte : byte + 4] = NAN_BYTE[stored] if byte < 512 else 0xFF
    out, lse = run(runner, rows_attn, q, rows, indices)
    assert out[0].isnan().all() and lse[0].isnan().all()
    assert torch.equal(out[1], results[0][1])


@pytest.mark.parametrize("form", ["fp8 kpe", "16-bit kpe", "rows"])
def test_sparse_mla_decodes_a_batch_from_a_growing_cache(runner, form):
    q = noise(2, 16, QUERIES, 576).bfloat16()
    cache, k = (
        ds_mla_rows(FNUZ, 2, 1, KEYS) if form == "rows" else [cache_of(FNUZ, 2, 1, KEYS, 576)] * 2
    )
    scales = {} if form == "rows" else {"k_scale": 2**-6, "v_scale": 0.5}

    def attend(q, cache, indices, **options):
        (q, qpe), latent, kpe = q.split(512, 3), cache[..., :512], cache[..., 512:]
        if form == "rows":
            latent, kpe = cache, None
        elif form == "16-bit kpe":
            kpe = kpe.bfloat16() * scales["k_scale"]
        return sparse_mla(q, latent, latent, indices, qpe, kpe, align="bottom_right", **options)

    for keys in (KEYS - 9, KEYS):  # which share a plan
        indices, counts = lists(2, QUERIES, 1, keys=keys)
        results = run(runner, attend, q, cache[:, :, :keys].clone(), indices, **scales)
        seen, counts = k[:, :, :keys], counts.transpose(1, 2).tril(keys - QUERIES)
        assert_attends(results, q, seen, seen[..., :512], counts, *scales.values())


@pytest.mark.parametrize(("queries", "keys"), [(0, 3), (2, 0)])
def test_empty_calls_with_rows(queries, keys):
    q, rows = noise(queries, 4, 576).bfloat16(), ds_mla_rows(FN, 3, 1)[0][:keys]
    out, lse = rows_attn(q, rows, torch.zeros(queries, 1, 2).int(), return_lse=True)
    assert out.shape == (queries, 4, 512) and not out.any() and lse.isneginf().all()


def test_a_long_list_is_split_and_a_sink_joins(runner):
    q, cache = noise(1, 16, 576).bfloat16(), cache_of(FNUZ, 600, 1, 576)
    indices, scales = torch.arange(600).view(1, 1, -1), {"k_scale": 0.01, "v_scale": 0.5}
    out, lse = run(runner, latent_attn, q, cache, indices, **scales)
    assert_attends_packed(
        (out, lse), q, cache, cache[..., :512], counts_of(indices, 600), 0.01, 0.5
    )
    halved, _ = run(runner, latent_attn, q, cache, indices, sink=lse[0], **scales)
    torch.testing.assert_close(halved, out / 2)


def test_auto_takes_ck_and_its_scales_are_read_by_the_device(notices):
    q, cache = noise(QUERIES, 16, 576).bfloat16(), cache_of(FNUZ, KEYS, 1, 576)
    (indices, counts), scale = lists(QUERIES, 1), torch.tensor([2**-5])
    with emulate() as gpu:
        rows_attn(q, ds_mla_rows(FNUZ, KEYS, 1)[0], indices)
        assert gpu.launches[-1].kernel == "sparge_gather_bf16_d576_r16_latent_fnuz_rows"
        for _ in range(2):
            results = latent_attn(q, cache, indices, k_scale=scale, v_scale=scale, return_lse=True)
            assert gpu.launches[-1].kernel == "sparge_gather_bf16_d576_r16_latent_fnuz"
            assert_attends_packed(results, q, cache, cache[..., :512], counts, scale, scale)
            scale /= 2
    assert gpu.findings == [] and not notices.records


class Watching(TorchDispatchMode):
    """Notes the largest tensor that an op allocates, also inside the library's own."""

    largest = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        assert (
            function is not torch.ops.aten._local_scalar_dense.default
            or arguments[0].dtype == torch.bool
        )
        if function.namespace == "sparge_rocm":
            with self:
                return function.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *arguments)
        result = function(*arguments, **options or {})
        if torch.is_tensor(result) and not function.is_view:
            self.largest = max(self.largest, result.nbytes)
        return result


@pytest.mark.parametrize("width", [576, 656])
def test_torch_copies_no_cache_and_reads_no_scale(width):
    q, cache = noise(1, 4, 576).bfloat16(), torch.zeros(4000, 2, width).to(FN)[::2, :1]
    scales = {"k_scale": torch.ones(1)} if width == 576 else {}
    with Watching() as watching:
        (latent_attn if scales else rows_attn)(q, cache, torch.arange(8).view(1, 1, 8), **scales)
    assert 8 * 512 * 4 <= watching.largest < cache.numel() / 10


@pytest.mark.parametrize("function", [latent_attn, rows_attn])
def test_under_torch_compile(function):
    q, (indices, _) = noise(QUERIES, 4, 576).bfloat16(), lists(QUERIES, 1)
    cache, scales = ds_mla_rows(FN, KEYS, 1)[0], {}
    if function is latent_attn:
        cache, scales = cache_of(FN, KEYS, 1, 576), {"k_scale": 0.01, "v_scale": torch.tensor(3.0)}
    recorder = AotEagerAndRecordGraphs()
    compiled = torch.compile(function, backend=recorder, fullgraph=True)
    assert torch.equal(compiled(q, cache, indices, **scales), function(q, cache, indices, **scales))
    assert "view.dtype" not in recorder.fw_graphs[0].code, "Inductor would copy the cache"


@pytest.mark.parametrize("name", ["q", "k", "k_scale", "qpe"])
def test_gradients_are_refused(name):
    q, k = noise(1, 2, 1, 16), cache_of(FN, 1, 1, 4, 16)
    given = {"q": q, "k": k, "v": k, "qpe": q, "kpe": k, "k_scale": torch.ones(1)}
    given[name] = given[name].clone().requires_grad_()
    indices = torch.zeros(1, 1, 1, 1).int()
    with torch.no_grad():
        assert sparse_mla(indices=indices, **given).isfinite().all()
    with pytest.raises(NotImplementedError, match=f"^{name} requires grad.*fp8 cache"):
        sparse_mla(indices=indices, **given)
    if name != "qpe":
        packed = [given[key][0].transpose(0, 1) for key in "qkv"]
        with pytest.raises(NotImplementedError, match=f"^{name} requires grad.*fp8 cache"):
            index_attn(*packed, indices[0], k_scale=given["k_scale"])


Q, CACHE, ROWS = (
    torch.zeros(1, 2, 576).bfloat16(),
    torch.zeros(4, 1, 576),
    torch.zeros(4, 1, 656).to(FN),
)


@pytest.mark.parametrize(
    ("q", "k", "v", "options", "message"),
    [
        (Q.to(FN), CACHE.to(FN), CACHE.to(FN), {}, "q has dtype torch.float8_e4m3fn; use float16"),
        (Q, CACHE.to(FN), CACHE.to(FNUZ), {}, "v has dtype torch.float8_e4m3fnuz but k has"),
        (Q, CACHE.to(FN), CACHE.bfloat16(), {}, "v has dtype torch.bfloat16 but k has"),
        (Q, CACHE.bfloat16(), CACHE.to(FN), {}, "v has dtype torch.float8_e4m3fn"),
        (Q, *[CACHE.to(torch.float8_e5m2)] * 2, {}, "k has dtype torch.float8_e5m2"),
        (Q, *[CACHE.bfloat16()] * 2, {"v_scale": 2.0}, "v_scale is for an fp8 cache"),
        (Q, *[CACHE.to(FN)] * 2, {"k_scale": -1.0}, "k_scale=-1.0 must lie between"),
        (Q, *[CACHE.to(FN)] * 2, {"k_scale": torch.ones(4)}, r"k_scale has shape \(4,\)"),
        (Q, *[ROWS.view(torch.uint8)] * 2, {}, r"does not tell their format; pass k.view\(dtype"),
        (Q.half(), ROWS, ROWS, {}, "q has torch.float16; use bfloat16"),
        (Q[..., :512], ROWS, ROWS, {}, "use head size 576"),
        (Q, ROWS, ROWS[..., :512], {}, "pass the whole rows as v too"),
        (Q, ROWS, ROWS, {"k_scale": 1.0}, "rows hold theirs"),
        (Q, ROWS, torch.zeros(4, 1, 657).to(FN)[..., 1:], {}, "v has strides.*multiples of 4"),
    ],
)
def test_refusals(q, k, v, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        index_attn(q, k, v, torch.zeros(1, 1, 1).int(), **options)


def test_kpe_is_none_with_rows_and_only_then():
    (q, qpe), indices = Q[:, :, None].split(512, 3), torch.zeros(1, 1, 1, 1).int()
    rows, latent = ROWS.view(1, 1, 4, 656), CACHE.view(1, 1, 4, 576)[..., :512].to(FN)
    with pytest.raises(ValueError, match="pass kpe=None"):
        sparse_mla(q, rows, rows, indices, qpe, rows[..., :64])
    with pytest.raises(TypeError, match=r"kpe must be a torch\.Tensor"):
        sparse_mla(q, latent, latent, indices, qpe, None)


@pytest.mark.default_cases(r"gfx942$")
@pytest.mark.parametrize(
    ("target", "stored", "width"),
    [(SM90, FN, 576), (SM90, FNUZ, 656), (GFX942, FNUZ, 576), (GFX942, FNUZ, 656)],
    ids=["sm90", "sm90 rows", "gfx942", "gfx942 rows"],
)
def test_tritons_kernel_fits_with_128_heads(target, stored, width, tmp_path):
    q, cache = torch.empty(8, 128, 576).bfloat16(), torch.empty(4096, 1, width).to(stored)
    function, scales = (latent_attn, {"k_scale": 2.0}) if width == 576 else (rows_attn, {})
    with on_target(target, "gather") as kernels:
        function(q, cache, torch.empty(8, 1, 2048).int(), backend="triton", **scales)
    assert list(kernels) == ["gather_fwd"]
    if target is GFX942:
        assert_fit_gfx942(kernels)
    else:
        assert_fits_hopper(kernels["gather_fwd"], tmp_path)
