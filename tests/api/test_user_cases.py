"""Failures that users report of other sparse and quantised attention libraries: wrong numbers.

A GPU runs the reported size, and the CPU and the emulator a small one of the same kind. Reports
about serving are in test_as_an_op.py and test_gpu.py, and those about builds in tests/codegen.
"""

import itertools

import pytest
import torch
from support import assert_attends, key_padding, real_qkv, relative_l1
from support.gradients import results_of

import sparge_rocm
from sparge_rocm import BlockPattern, SpargeConfig, merge_attn, reference

BF16 = {"dim": 128, "dtype": torch.bfloat16}
WIDE = {"batch": 7, "heads": (8, 8), "dtype": torch.bfloat16}
EXACTLY = {"atol": 0, "rtol": 0}


def sized(runner, small, reported):
    return reported if runner.device == "cuda" else small


def qkv(runner, seq_q, seq_k=None, *, heads, batch=1, **reported):
    """Off a GPU: one head of 64 in fp16, whose kernels the other tests have compiled."""
    if runner.device == "cpu":
        return runner.qkv(seq_q, seq_k, batch=min(batch, 2))
    return runner.qkv(seq_q, seq_k, batch=batch, heads=(heads, heads), **BF16 | reported)


def test_stale_memory_never_reaches_the_output(runner):
    tensors = qkv(runner, sized(runner, 333, 4173), heads=24)
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors)
    first = runner.check(q, k, v, topk=0.5)
    with runner.active():
        size = sparge_rocm.workspace_size(q, k, v, topk=0.5, backend=runner.backend)
    for _ in range(sized(runner, 1, 50)):
        torch.full_like(q, torch.nan)  # freed at once, and then handed out as the output
        stale = torch.full((size,), 255, dtype=torch.uint8, device=q.device)  # NaN in any float
        again = runner.attn(q, k, v, topk=0.5, workspace=stale)
        torch.testing.assert_close(again, first, **EXACTLY)


def test_short_and_ragged_lengths_inside_nan(runner):
    reported = [(1, 9, 9), (9, 12, 12), (1, 1001, 503), *((1, n, n) for n in (63, 65, 127, 129))]
    for batch, seq_q, seq_k in sized(runner, [(2, 12, 12), (1, 129, 63)], reported):
        runner.check(*qkv(runner, seq_q, seq_k, batch=batch, heads=20, dtype=torch.half), topk=0.5)


@pytest.mark.default_cases("int8_fp8")
@pytest.mark.parametrize("quant", ["none", "int8_fp8"])
def test_a_zero_channel_a_zero_query_block_and_constant_keys(runner, quant):
    q, k, v = qkv(runner, sized(runner, 130, 1024), sized(runner, 512, 1024), heads=2)
    q[:, :, :128], v[..., 5] = 0, 0
    config = SpargeConfig(topk=0.5, predictor="mean", fill=False, quant=quant)
    for keys in (k, torch.full_like(k, 2.5)):
        out, lse = runner.attn(q, keys, v, config=config)
        assert out.isfinite().all()
        assert lse.isfinite().all()
        assert not out[..., 5].any()
        kept = runner.predict(q, keys, config=config).to_mask()[:, :, :1].float()
        mean = (kept / kept.sum(-1, keepdim=True) / 128).repeat_interleave(128, -1) @ v.float()
        error = relative_l1(out[:, :, :128], mean.expand(-1, -1, 128, -1))
        assert error < (torch.finfo(q.dtype).eps if quant == "none" else 0.05)


def test_prediction_and_fill_read_packed_views_past_32_bits(runner):
    """test_gpu.py has a batch of such tensors, and test_attend.py a given pattern."""
    heads, tokens, dim, stride = sized(runner, (1, 390, 64, 3 * 2**21), (56, 99866, 128, 21504))
    storage = torch.empty(tokens * stride, dtype=torch.float16, device=runner.device)
    generator = torch.Generator(runner.device).manual_seed(0)
    views = [
        storage.as_strided((1, heads, tokens, dim), (0, dim, stride, 1), i * heads * dim)
        for i in range(3)
    ]
    for x in views:
        x.normal_(generator=generator)
    far = [x[:, -1:].clone() for x in runner.attn(*views, topk=0.02)]
    near = runner.attn(*(x[:, -1:].contiguous() for x in views), topk=0.02)
    assert far[0][0, 0, -1].any()
    torch.testing.assert_close(far, near, **EXACTLY)


@pytest.mark.default_cases("bottom_right")
@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
def test_predictor_and_kernel_share_the_diagonal_of_a_cached_prefix(runner, align):
    for seq_q, seq_k in itertools.permutations(sized(runner, (130, 390), (1560, 4680))):
        q, k, v = qkv(runner, seq_q, seq_k, heads=12)
        _, lse = runner.check(q, k, v, is_causal=True, align=align, topk=0.3)
        blind = max(seq_q - seq_k, 0) if align == "bottom_right" else 0
        assert lse[0, 0].isinf().tolist() == [True] * blind + [False] * (seq_q - blind)


def assert_dense(runner, q, k, v):
    """By default, on this back end and on whichever "auto" takes."""
    out, lse = runner.attn(q, k, v)
    assert_attends((out, lse), q, k, v, topk=1)
    with runner.active():
        assert_attends((sparge_rocm.attn(q, k, v), lse), q, k, v, topk=1)


def test_a_single_query_sees_every_key(runner):
    dims = (64, 128) if runner.backend == "ck" else (64, 128, 256)
    kinds = list(itertools.product(dims, (torch.float16, torch.bfloat16)))
    for dim, dtype in kinds[:1] if runner.place == "emulator" else kinds:
        assert_dense(
            runner, *runner.qkv(1, 512, heads=sized(runner, (1, 1), (8, 8)), dim=dim, dtype=dtype)
        )


def test_cross_attention_with_short_text_stays_dense_by_default(runner):
    for text in sized(runner, [77], [512, 257, 77]):
        for lengths in itertools.permutations((sized(runner, 400, 32760), text)):
            q, k, v = qkv(runner, *lengths, heads=12)
            out, lse = runner.attn(q, k, v)
            rows = slice(-300, None)
            assert_attends((out[:, :, rows], lse[:, :, rows]), q[:, :, rows], k, v, topk=1)
            assert runner.predict(q, k).density == 1


@pytest.mark.default_cases(r"72|256")
@pytest.mark.parametrize("dim", [40, 72, 80, 96, 160, 256])
def test_head_sizes_from_40_to_256_run_sparse(runner, dim):
    if runner.place == "emulator" and (runner.backend == "ck" or dim != 80):
        pytest.skip("test_attend.py has CK's refusal, and each size in the emulator")
    q, k, v = runner.qkv(*sized(runner, (130, 600), (1024,)), dim=dim, **sized(runner, {}, WIDE))
    if runner.backend == "ck":
        runner = type(runner)("auto", runner.place)
    out, _ = runner.check(q, k, v, topk=0.25)
    assert relative_l1(out, reference.attn(q, k, v, topk=1)[0]) > 0.02


def test_a_vaes_head_size_runs_dense_and_says_so(runner, notices):
    q, k, v = runner.qkv(sized(runner, 300, 1024), dim=512, **sized(runner, {}, WIDE))
    with runner.active():
        out, lse = sparge_rocm.attn(q, k, v, topk=0.25, return_lse=True)
        assert_attends((out, lse), q, k, v, topk=1)
        assert_attends((sparge_rocm.attn(q, k, v, topk=0.25), lse), q, k, v, topk=1)
    assert notices.text.count("head size above 256 run dense") == 1


def with_padded_text(runner):
    image, text = sized(runner, (128, 256), (4096, 256))
    q, k, v = qkv(runner, sized(runner, 70, image + text), image + text, batch=2, heads=24)
    return q, k, v, key_padding(k, (0, image + 11), (0, image + 200))


@pytest.mark.parametrize(
    "settings", [{}, {"predictor": "mean", "fill": False, "quant": "int8_fp8"}], ids=str
)
def test_padding_reaches_neither_the_output_nor_the_blocks_whatever_it_holds(runner, settings):
    q, k, v, mask = with_padded_text(runner)
    options = {"attn_mask": mask, "config": SpargeConfig(topk=0.5, **settings)}
    clean = (runner.attn if settings else runner.check)(q, k, v, **options)
    blocks = runner.predict(q, k, **options).to_mask()
    junk = q.new_tensor([1e4, torch.nan, torch.inf, -torch.inf]).repeat(k.shape[2] // 4)[:, None]
    k, v = (x.where(mask.mT, junk) for x in (k, v))
    torch.testing.assert_close(runner.attn(q, k, v, **options), clean, **EXACTLY)
    assert torch.equal(runner.predict(q, k, **options).to_mask(), blocks)
    out, lse = runner.attn(q, k, v, **options | {"attn_mask": mask & False})
    assert not out.any()
    assert (lse == -torch.inf).all()


def test_padding_reaches_no_gradient(runner):
    q, k, v, mask = with_padded_text(runner)

    def attend(q, k, v):
        return sparge_rocm.attn(q, k, v, mask, topk=1, backend=runner.backend, return_lse=True)

    with runner.active():
        clean = results_of(attend, (q, k, v))
        dirty = results_of(attend, (q, *(x.where(mask.mT, torch.nan) for x in (k, v))))
    torch.testing.assert_close(dirty, clean, atol=1e-3, rtol=torch.finfo(q.dtype).eps)


def largest_allocation(runner, *arguments, **options):
    """The result; and the peak on a GPU, or the largest single allocation elsewhere."""
    if runner.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return runner.attn(*arguments, **options), torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        result = runner.attn(*arguments, **options)
    return result, max(event.self_cpu_memory_usage for event in profile.events())


def test_a_users_block_mask_needs_no_token_mask(runner):
    tokens = {"emulator": 600, "cpu": 16000}.get(runner.place, 96000)
    q, k, v = runner.qkv(tokens, heads=(2, 2), **sized(runner, {}, BF16))
    table = torch.eye(-(-tokens // 128), dtype=torch.bool, device=q.device)[None, None]
    table[:, :, 1] = False
    pattern = BlockPattern.from_mask(table)
    (out, lse), peak = largest_allocation(runner, q, k, v, pattern=pattern)
    assert peak < 3 * q.nbytes
    assert not out[:, :, 128:256].any()
    assert (lse[:, :, 128:256] == -torch.inf).all()
    last = [x[:, :, (table.shape[2] - 1) * 128 :] for x in (out, lse, q, k, v)]
    assert_attends(last[:2], *last[2:], topk=1)

    rows, columns = -(-tokens // 128), -(-tokens // 64)
    transposed = BlockPattern.from_mask(table.new_ones(1, 1, columns, rows), (128, 64))
    with pytest.raises(ValueError, match=rf"need \({rows}, {columns}\)"):
        runner.attn(q, k, v, pattern=transposed)


@pytest.mark.default_cases("int8")
@pytest.mark.parametrize(("quant", "bound"), [("none", 0), ("int8", 0.035)])
def test_halves_with_different_means_merge_by_their_lse(runner, quant, bound):
    q, k, v = qkv(runner, sized(runner, 128, 4096), sized(runner, 512, 4096), heads=4)
    k = torch.cat([half + mean for half, mean in zip(k.chunk(2, 2), (3, -3), strict=True)], 2)
    halves = zip(k.chunk(2, 2), v.chunk(2, 2), strict=True)
    config = SpargeConfig(topk=1, sim_threshold=0.1, quant=quant)
    parts = [runner.attn(q, *half, config=config) for half in halves]
    out, lse = merge_attn(*zip(*parts, strict=True))
    if quant == "none":
        assert_attends((out, lse), q, k, v, topk=1)
    else:
        expected, expected_lse = reference.attn(q, k, v, topk=1)
        assert relative_l1(out, expected) < bound
        assert (lse - expected_lse).abs().mean() < 0.05


@pytest.mark.parametrize("tokens", [1024, 6656, 8192, 115000])
def test_the_default_is_dense_below_the_break_even_and_memory_is_as_stated(gpu_runner, tokens):
    q, k, v = (torch.randn(1, 24, tokens, 128, device="cuda", dtype=torch.bfloat16) for _ in "qkv")
    assert (sparge_rocm.backend_for(q, k, v) == "sdpa") == (tokens < 8192)
    for topk in (0.8, 0.1):
        with gpu_runner.active():
            stated = sparge_rocm.workspace_size(q, k, v, topk=topk, backend=gpu_runner.backend)
        result, peak = largest_allocation(gpu_runner, q, k, v, topk=topk)
        assert peak <= stated + sum(x.nbytes for x in result) + 3 * 2**21  # the allocator rounds up


@pytest.mark.parametrize("backend", ["triton", "ck"])
def test_the_work_falls_with_the_density_prediction_included(backend):
    q, k, v = torch.randn(3, 1, 1, 2560, 64, generator=torch.Generator().manual_seed(0)).half()

    def products(topk):
        with sparge_rocm.emulator.emulate("gfx942") as gpu:
            sparge_rocm.attn(q[:, :, :128], k, v, topk=topk, backend=backend)
        counts = [x.instructions.items() for x in gpu.launches]
        return sum(n for launch in counts for name, n in launch if "mfma" in name)

    assert products(0.1) < 0.75 * products(1)


def real_layer(runner):
    q, k, v = real_qkv(sized(runner, 1024, 8192), device=runner.device)
    return (q, k, v) if runner.device == "cuda" else (q[:, :1], k[:, :1], v[:, :1])


def test_defaults_are_usable_and_one_sample_calibrates_into_a_shareable_file(runner, tmp_path):
    q, k, v = real_layer(runner)
    dense, _ = reference.attn(q, k, v, is_causal=True, topk=1)
    found = sparge_rocm.calibrate([(q, k, v)], max_l1=0.05, is_causal=True)
    sparge_rocm.save_configs({"layer": found}, tmp_path / "configs.json")
    for config in (
        SpargeConfig(min_tokens=0),
        sparge_rocm.load_configs(tmp_path / "configs.json")["layer"],
    ):
        assert relative_l1(runner.attn(q, k, v, is_causal=True, config=config)[0], dense) <= 0.05
    assert runner.predict(q, k, is_causal=True, config=found).density < 0.9


def test_error_falls_as_the_kept_mass_rises_to_a_true_dense_setting(runner):
    q, k, v = real_layer(runner)
    dense, _ = reference.attn(q, k, v, is_causal=True, topk=1)
    results = [runner.attn(q, k, v, is_causal=True, cdf=cdf) for cdf in (0.5, 0.99, 1)]
    errors = [relative_l1(out, dense) for out, _ in results]
    assert errors[0] > errors[1] >= errors[2]
    assert_attends(results[2], q, k, v, is_causal=True, topk=1)


@pytest.mark.parametrize("text_first", [True, False])
def test_text_rows_are_dense_and_every_query_sees_all_text(runner, text_first):
    flux, cogvideo = (24, 512, 4096, 128), (30, 226, 17550, 64)
    for heads, count, image, dim in sized(runner, [(1, 140, 600, 64)], [flux, cogvideo]):
        q, k, v = qkv(runner, count + image, heads=heads, dim=dim)
        text = slice(0, count) if text_first else slice(-count, None)
        config = SpargeConfig(topk=sized(runner, 0, 0.5), dense_tokens=[(text.start, text.stop)])
        out, lse = runner.attn(q, k, v, config=config)
        assert_attends((out[:, :, text], lse[:, :, text]), q[:, :, text], k, v, topk=1)
        pattern = runner.predict(q, k, config=config)
        assert pattern.to_mask()[..., torch.arange(count + image)[text] // 128].all()
        assert pattern.density < 0.8
