"""`index_attn` against a dense table that is counted from the indices."""

import functools
import random

import pytest
import torch
from support.gradients import assert_differentiates, results_of
from support.indices import counts_of
from support.ops import Recording
from support.runners import Runner

import sparge_rocm
from sparge_rocm import index_attn

TORCH, EMULATOR, CK = Runner("torch", "cpu"), Runner("triton", "emulator"), Runner("ck", "emulator")
GPU = pytest.param(Runner("triton", "gpu"), marks=pytest.mark.gpu)
everywhere = pytest.mark.parametrize("runner", [TORCH, EMULATOR, CK, GPU], ids=str)


def problem(runner=TORCH, tokens=(3, 50), heads=(6, 2), dims=(32, 16), n=70, dtype=torch.half):
    """The defaults share one compiled kernel. Lists hold duplicates, and entries out of range."""
    generator = torch.Generator().manual_seed(0)
    shapes = zip((*tokens, tokens[1]), (*heads, heads[1]), (dims[0], *dims), strict=True)
    qkv = [torch.randn(shape, generator=generator).to(runner.device, dtype) for shape in shapes]
    indices = torch.randint(-5, tokens[1] + 5, (tokens[0], heads[1], n), generator=generator)
    return *qkv, indices.to(runner.device)


def attending(runner, indices, **options):
    return functools.partial(
        index_attn, indices=indices, backend=runner.backend, return_lse=True, **options
    )


def check(runner, q, k, v, indices, scale=None, **options):
    function, shared = attending(runner, indices, scale=scale, **options), indices.shape[1]
    counts = counts_of(indices, len(k)).transpose(0, 1).repeat_interleave(q.shape[1] // shared, 0)
    with runner.active():
        return assert_differentiates(function, q, k, v, counts, packed=True, scale=scale)


def results(runner, q, k, v, indices, **options):
    with runner.active():
        return results_of(attending(runner, indices, **options), (q, k, v))


def same(first, second):
    return all(map(torch.equal, first, second))


@pytest.mark.default_cases("emulator")
@everywhere
@pytest.mark.parametrize("deterministic", [False, True])
def test_it_attends_over_the_listed_keys(runner, deterministic):
    q, k, v, indices = problem(runner)
    indices[0, 0], indices[1, 0, :69] = -1, 50
    indices[2, 1, :4] = torch.tensor([2**32 + 1, -(2**32) + 2, 2**63 - 1, -(2**63)])
    check(runner, q, k, v, indices, deterministic=deterministic)


@pytest.mark.default_cases("emulator")
@everywhere
@pytest.mark.parametrize(
    ("tokens", "n"), [((0, 9), 4), ((2, 0), 4), ((2, 9), 0), ((1, 1), 9), ((2, 9), 1)], ids=str
)
def test_short_and_empty_calls(runner, tokens, n):
    q, k, v, indices = problem(runner, tokens, n=n)
    if tokens[1]:
        check(runner, q, k, v, indices)
    else:
        out, lse, d_q, *_ = results(runner, q, k, v, indices)
        assert not out.any() and not d_q.any() and lse.isneginf().all()


@everywhere
def test_a_long_list_for_one_query_is_split_and_merged(runner):
    q, k, v, indices = problem(runner, (1, 300), heads=(2, 1), n=700)
    indices[..., :400] = -1
    check(runner, q, k, v, indices)


@everywhere
@pytest.mark.parametrize("deterministic", [False, True])
def test_keys_that_nobody_lists_may_hold_anything(runner, deterministic):
    q, k, v, indices = problem(runner)
    indices[(indices % 3 == 0) | (indices == 49)] = -1
    clean = results(runner, q, k, v, indices, deterministic=True)
    k[::3], v[::3], k[49], v[49] = torch.nan, torch.inf, 6e4, torch.nan
    dirty = results(runner, q, k, v, indices, deterministic=deterministic)
    torch.testing.assert_close(dirty, clean)


@everywhere
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_gradient_that_is_not_finite_reaches_only_its_keys(runner, deterministic):
    """Loss scaling relies on it."""
    *qkv, indices = problem(runner, n=4)
    d_out = torch.ones(3, 6, 16).to(qkv[0])
    d_out[1, 0, 5], indices[1, 0], indices[2] = torch.inf, torch.tensor([7, -1, 9, 9]), -1
    d_out[2] = torch.nan  # an empty row passes nothing on
    with runner.active():
        out, _ = attending(runner, indices, deterministic=deterministic)(
            *(x.requires_grad_() for x in qkv)
        )
        _, *d_keys = torch.autograd.grad(out, qkv, d_out)
    for gradient in d_keys:
        assert (~gradient.isfinite()).any(2).nonzero().tolist() == [[7, 0], [9, 0]]


@everywhere
def test_deterministic_sums_do_not_depend_on_the_order_of_the_queries(runner):
    q, k, v, indices = problem(runner, (2000 if runner.device == "cuda" else 6, 20), n=20)

    def gradients(order):
        keys = k.clone().requires_grad_(), v.clone().requires_grad_()
        out, _ = attending(runner, indices[order])(q[order], *keys)
        return torch.autograd.grad(out, keys, out.detach())

    order = torch.arange(len(q))
    torch.use_deterministic_algorithms(True)
    try:
        with runner.active():
            assert same(gradients(order), gradients(order if runner == TORCH else order.flip(0)))
    finally:
        torch.use_deterministic_algorithms(False)


@everywhere
def test_deterministic_sums_keep_small_gradients_beside_large_ones(runner):
    q, k, v, indices = problem(runner, (2, 50))
    indices = torch.stack([indices[0] % 25, indices[1] % 25 + 25])
    d_out = torch.tensor([2.0**12, 2.0**-8]).to(q)[:, None, None].expand(2, 6, 16)

    def d_v(deterministic):
        out, _ = attending(runner, indices, deterministic=deterministic)(q, k, v.requires_grad_())
        return torch.autograd.grad(out, v, d_out)[0]

    with runner.active():
        torch.testing.assert_close(d_v(True), d_v(False), atol=1e-7, rtol=2e-3)


@everywhere
def test_the_latent_form_whose_values_are_the_keys_first_channels(runner):
    tokens, heads, n = ((9, 900), 128, 600) if runner.device == "cuda" else ((1, 30), 20, 20)
    q, k, _, indices = problem(runner, tokens, (heads, 1), (576, 1), n, torch.bfloat16)
    check(runner, q, k, k[..., :512], indices.int())


@pytest.mark.parametrize("runner", [TORCH, GPU], ids=str)
@pytest.mark.parametrize(
    ("heads", "dims"), [((3, 3), (1, 5)), ((70, 1), (200, 256)), ((130, 1), (72, 128))], ids=str
)
def test_odd_groups_and_head_sizes(runner, heads, dims):
    check(runner, *problem(runner, (7, 99), heads, dims))


@everywhere
@pytest.mark.parametrize("scale", [0.0, -0.4])
def test_strided_input_one_list_for_all_heads_and_any_scale(runner, scale):
    q, k, v, indices = problem(runner, (6, 100))
    k = k.transpose(0, 1).contiguous().transpose(0, 1)
    check(runner, q[::2], k[:50], v[::2], indices[3:, 1:, ::2], scale)


@everywhere
def test_huge_scores_stay_finite(runner):
    q, k, v, indices = problem(runner)
    out, lse, *gradients = results(runner, q * 1000, k * 1000, v / 100, indices)
    expected, *_ = results(TORCH, *(x.cpu() for x in (q * 1000, k * 1000, v / 100, indices)))
    torch.testing.assert_close(out.cpu(), expected)
    assert not any(x.isnan().any() for x in (lse, *gradients))


@pytest.mark.parametrize("seed", range(15))
def test_random_calls(seed):
    rng = random.Random(seed)
    kv_heads, dims = rng.randint(1, 3), (rng.randint(2, 70), rng.randint(2, 70))
    sizes = (rng.randint(1, 40), rng.randint(1, 90)), (kv_heads * rng.randint(1, 5), kv_heads), dims
    dtype = rng.choice([torch.half, torch.bfloat16])
    q, k, v, indices = problem(TORCH, *sizes, rng.randint(2, 120), dtype)
    indices = indices[:, : rng.choice([1, kv_heads])].to(rng.choice([torch.int32, torch.int64]))
    check(TORCH, q, k, rng.choice([v, k, k[..., : dims[1]]]), indices)


def test_float64_gradients_are_exact():
    *qkv, indices = problem(TORCH, (3, 5), (4, 2), (3, 2), 6, torch.float64)
    qkv = [x.requires_grad_() for x in qkv]
    assert index_attn(*qkv, indices, return_lse=True)[1].dtype == torch.float32
    assert torch.autograd.gradcheck(functools.partial(index_attn, indices=indices), qkv)


def test_the_torch_back_end_multiplies_only_listed_keys():
    q, k, v, indices = problem(TORCH, (40, 5000), n=8)
    with torch.profiler.profile(with_flops=True) as profile:
        index_attn(q, k, v, indices)
    assert sum(x.flops for x in profile.events() if x.name == "aten::bmm") == 2 * 40 * 6 * 8 * 48


@pytest.mark.parametrize("runner", [TORCH, GPU], ids=str)
def test_it_is_a_conforming_op(runner):
    *qkv, indices = problem(runner)
    with Recording() as recording:
        index_attn(*qkv, indices, deterministic=True, backend=runner.backend)
    op, (q, k, v, *rest) = recording.calls["sparge_rocm::gather_attn"]
    torch.library.opcheck(op, (*(x.detach().requires_grad_() for x in (q, k, v)), *rest))


def test_one_compiled_graph_serves_every_length():
    def function(q, k, v, indices):
        return index_attn(q, k, v, indices, scale=0.3, return_lse=True)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, n, stance in (((3, 50), 70, "default"), ((9, 21), 5, "fail_on_recompile")):
        *qkv, indices = problem(TORCH, tokens, n=n)
        with torch.compiler.set_stance(stance):
            got = results_of(functools.partial(compiled, indices=indices), qkv)
        assert same(got, results(TORCH, *qkv, indices, scale=0.3))


def test_autocast_casts_the_operands():
    q, k, v, indices = problem(dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        out = index_attn(q, k.half(), v, indices)
    assert torch.equal(out, index_attn(q.bfloat16(), k.half().bfloat16(), v.bfloat16(), indices))


@pytest.mark.gpu
@pytest.mark.parametrize("n", [70, 3000])
def test_repeated_and_captured_calls_read_their_own_tensors(n):
    q, k, v, indices = problem(Runner("triton", "gpu"), n=n)
    for _ in range(3):
        q, k, v, indices = q.roll(1, 0), k.roll(1, 0), v.roll(2, 0), indices.roll(1, 1)
        expected = index_attn(q, k, v, indices, backend="torch")
        torch.testing.assert_close(index_attn(q, k, v, indices), expected, atol=2e-3, rtol=2e-3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = index_attn(q, k, v, indices)
    indices //= 2
    graph.replay()
    assert torch.equal(out, index_attn(q, k, v, indices))


def test_auto_says_when_triton_cannot_serve(notices):
    q, k, v, indices = problem(dims=(640, 16))
    with sparge_rocm.emulator.emulate("gfx942"):
        out = index_attn(q, k, v, indices)
        with pytest.raises(NotImplementedError, match="head size is 640; it takes up to 576"):
            index_attn(q, k, v, indices, backend="triton")
    assert "slower back end" in notices.text
    assert torch.equal(out, index_attn(q, k, v, indices, backend="torch"))


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("q", lambda x: x[None], ValueError, r"q has shape \(1, 3, 6, 32\)"),
        ("q", lambda x: x[:, :5], ValueError, "q has 5 heads and k has 2"),
        ("q", lambda x: x.int(), TypeError, "q has dtype torch.int32"),
        ("k", lambda x: x.float(), TypeError, "k has dtype torch.float32"),
        ("k", lambda x: x[..., :8], ValueError, "k has head size 8"),
        ("v", lambda x: x[1:], ValueError, r"v has \(tokens, heads\) \(49, 2\)"),
        ("v", lambda x: None, TypeError, "v must be a torch.Tensor"),
        ("indices", lambda x: x.tolist(), TypeError, "indices must be a torch.Tensor"),
        ("indices", lambda x: x.float(), TypeError, "indices has dtype torch.float32"),
        ("indices", lambda x: x[:, 0], ValueError, r"indices has shape \(3, 70\)"),
        ("indices", lambda x: x[:1], ValueError, r"indices has shape \(1, 2, 70\)"),
        ("indices", lambda x: x.repeat(1, 3, 1), ValueError, r"indices has shape \(3, 6, 70\)"),
        ("indices", lambda x: x.to("meta"), ValueError, "indices is on meta"),
        ("scale", lambda _: float("nan"), ValueError, "scale=nan"),
        ("deterministic", lambda _: 1, TypeError, "deterministic=1"),
        ("backend", lambda _: "cuda", ValueError, "backend='cuda'"),
        ("backend", lambda _: "ck", NotImplementedError, "backend='ck'"),
        ("backend", lambda _: "triton", NotImplementedError, "q is on cpu"),
    ],
)
def test_bad_arguments_are_named(name, change, error, message):
    arguments = dict(zip(("q", "k", "v", "indices"), problem(), strict=True))
    with pytest.raises(error, match=message):
        index_attn(**{**arguments, name: change(arguments.get(name))})
