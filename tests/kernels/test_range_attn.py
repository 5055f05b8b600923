"""`range_attn` against float64, in both loop orders."""

import functools
import itertools

import pytest
import torch
from support.gradients import assert_differentiates, results_of
from support.ranges import assert_ranges, block_slices, counts_of, packed_qkv, random_slices
from support.runners import Runner

from sparge_rocm import RangePlan, range_attn

CPU, EMULATOR, GPU = Runner("torch", "cpu"), Runner("triton", "emulator"), Runner("triton", "gpu")
CK = Runner("ck", "emulator")
BLOCKS = [(128, 128), (64, 64), (32, 64), (16, 64), (64, 8), (16, 8), (128, 1), (None, None)]
HEADS = [((8, 8), 128), ((16, 4), 128), ((1, 1), 64), ((4, 2), 64)]
KEPT = [0.1, 0.5, 1]
# One of each type, unaligned and overlapping. Queries from 150 and keys 0 to 2 are left out.
MIXED = (
    [(70, 150), (0, 131), (5, 90), (20, 60), (9, 9), (0, 128), (64, 65)],
    [(3, 200), (40, 150), (100, 190), (10, 77), (0, 50), (128, 256), (7, 8)],
    [0, 1, 2, 3, 0, 0, 0],
)

loops = pytest.mark.parametrize("loop", ["q", "k"])
runners = pytest.mark.parametrize(
    "runner", [CPU, EMULATOR, CK, pytest.param(GPU, marks=pytest.mark.gpu)], ids=str
)


@pytest.mark.default_cases(r"triton.*k$|ck-emulator.*q$")
@loops
@runners
def test_overlapping_slices_of_every_type_beside_huge_uncovered_tokens(runner, loop):
    qkv = packed_qkv(runner, 270, 260, heads=(2, 1))
    counts = counts_of(MIXED, 270, 260)
    junk = [x.sign() * torch.finfo(x.dtype).max for x in qkv]
    for x, covered in zip(junk, (counts.any(1), counts.any(0), counts.any(0)), strict=True):
        x[covered] = 0
    options = {"plan": RangePlan(*MIXED, loop=loop), "backend": runner.backend, "return_lse": True}

    def attend(*inputs):
        return range_attn(*map(torch.add, inputs, junk), **options)

    with runner.active():
        assert_differentiates(attend, *qkv, counts, packed=True)


@loops
@pytest.mark.parametrize(("case", "block"), list(enumerate(BLOCKS)))
def test_block_patterns(case, block, loop):
    heads, dim = HEADS[2 + case % 2]
    qkv = packed_qkv(CPU, 256, 384, heads=heads, dim=dim)
    assert_ranges(CPU, *qkv, block_slices(256, 384, block, KEPT[(case + 1) % 3], case), loop)


@pytest.mark.gpu
@loops
@pytest.mark.parametrize("block", BLOCKS)
def test_block_patterns_at_full_size(block, loop):
    heads, dim = HEADS[BLOCKS.index(block) % len(HEADS)]
    qkv = packed_qkv(GPU, 2048, heads=heads, dim=dim)
    for kept in KEPT:
        assert_ranges(GPU, *qkv, block_slices(2048, 2048, block, kept), loop)


@loops
@pytest.mark.parametrize("seed", range(8))
def test_random_slices(seed, loop):
    seq_q, seq_k = 17 + seed * 97 % 300, 9 + seed * 61 % 300
    dtype = (torch.float16, torch.bfloat16)[seed % 2]
    q, k, v = packed_qkv(CPU, seq_q, seq_k, heads=(6, 1 + seed % 3), dim=40, dtype=dtype, seed=seed)
    settings = {"scale": (None, 0.3, -0.1)[seed % 3], "softcap": (0.0, 2.0)[seed // 4]}
    assert_ranges(CPU, q, k, v, random_slices(seq_q, seq_k, 12, seed), loop, **settings)


@pytest.mark.gpu
@loops
@pytest.mark.parametrize("seed", range(6))
def test_random_slices_on_the_gpu(seed, loop):
    seq_q, seq_k = 700 + seed * 397, 2500 - seed * 311
    qkv = packed_qkv(GPU, seq_q, seq_k, heads=(16, 4), dim=128, seed=seed)
    assert_ranges(GPU, *qkv, random_slices(seq_q, seq_k, 30, seed), loop)


@loops
@pytest.mark.parametrize("runner", [CPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=str)
@pytest.mark.parametrize("shape", [(2,), (3, 2), (270, 3, 2)])
def test_softcap_and_sink(runner, shape, loop):
    qkv = packed_qkv(runner, 270, 260, heads=(2, 1))
    sink = 3 + torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(runner.device)
    attend = functools.partial(assert_ranges, runner, *qkv, MIXED, loop, softcap=5.0)
    _, lse, *_ = attend(sink=sink)
    torch.testing.assert_close(
        lse[-1], (sink[-1] if sink.dim() == 3 else sink).view(-1, 2).logsumexp(0)
    )


@pytest.mark.default_cases("q")
@loops
def test_softcap_and_sink_on_ck(loop):
    sink = 3 + torch.randn(3, 2, generator=torch.Generator().manual_seed(0))
    assert_ranges(CK, *packed_qkv(CK, 270, 260, heads=(2, 1)), MIXED, loop, softcap=5.0, sink=sink)


@loops
def test_float64_with_a_sink_passes_gradcheck(loop):
    plan = RangePlan([(0, 3), (1, 4)], [(0, 4), (2, 5)], [1, 2], loop=loop)
    qkv = packed_qkv(CPU, 5, 6, heads=(2, 1), dim=4, dtype=torch.float64)
    inputs = [x.clone().requires_grad_() for x in (*qkv, torch.ones(2, dtype=torch.float64))]
    assert torch.autograd.gradcheck(
        lambda *x: range_attn(*x[:3], plan=plan, sink=x[3], softcap=2.0), inputs, fast_mode=True
    )


@loops
def test_a_sink_of_minus_infinity_changes_nothing(loop):
    qkv = packed_qkv(CPU, 270, 260, dtype=torch.float32)
    attend = functools.partial(range_attn, plan=RangePlan(*MIXED, loop=loop), return_lse=True)
    sink = torch.full((2, 1), -torch.inf)
    *results, d_sink = results_of(lambda *x: attend(*x[:3], sink=x[3]), (*qkv, sink))
    torch.testing.assert_close(results, list(results_of(attend, qkv)))
    assert not d_sink.any()


@loops
@runners
@pytest.mark.parametrize(
    ("lengths", "slices"),
    [
        ((5, 7), ([], [], [])),
        ((5, 7), ([(2, 2), (0, 5), (0, 5)], [(0, 7), (7, 7), (0, 4)], [0, 1, 3])),
        ((0, 7), ([(0, 0)], [(0, 7)], [0])),
        ((5, 0), ([(0, 5)], [(0, 0)], [1])),
    ],
)
def test_nothing_kept(runner, lengths, slices, loop):
    assert_ranges(runner, *packed_qkv(runner, *lengths, heads=(2, 1)), slices, loop)


@pytest.mark.gpu
@loops
def test_deterministic_gradients(loop):
    qkv = packed_qkv(GPU, 2048, heads=(16, 4), dim=128)
    slices = block_slices(2048, 2048, (64, 8), 0.5)
    first, second = (assert_ranges(GPU, *qkv, slices, loop, deterministic=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("loop", ["q", "k", None])
@pytest.mark.parametrize("runner", [CPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=str)
def test_compiles_into_one_graph(runner, loop):
    def attend(q, k, v, sink, *, pattern):
        return range_attn(q, k, v, **pattern, sink=sink, softcap=5.0, return_lse=True)

    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (270, 400):
        slices = [torch.tensor(x[: tokens // 50]) for x in MIXED]
        pattern = dict(zip(("q_ranges", "k_ranges", "mask_types"), slices, strict=True))
        pattern = {"plan": RangePlan(*slices, loop=loop)} if loop else pattern
        inputs = (
            *packed_qkv(runner, tokens, 260, heads=(2, 1)),
            torch.ones(2, device=runner.device),
        )
        torch.testing.assert_close(
            *(results_of(functools.partial(f, pattern=pattern), inputs) for f in (compiled, attend))
        )


@loops
def test_a_plan_from_inference_mode_trains_under_autocast(loop):
    with torch.inference_mode():
        plan = RangePlan(*MIXED, loop=loop)
    qkv = packed_qkv(CPU, 270, 260, dtype=torch.float32)
    attend = functools.partial(range_attn, plan=plan, return_lse=True)
    with torch.autocast("cpu", torch.bfloat16):
        results = results_of(attend, qkv)
    expected = results_of(attend, [x.bfloat16() for x in qkv])
    assert results[0].dtype == torch.bfloat16 and results[0].is_contiguous()
    torch.testing.assert_close(results, expected, check_dtype=False)


@pytest.mark.gpu
@loops
def test_a_host_plan_never_waits_again_and_can_be_captured(loop):
    q, k, v = packed_qkv(GPU, 270, 260, heads=(2, 1))
    attend = functools.partial(range_attn, plan=RangePlan(*MIXED, loop=loop), return_lse=True)
    results_of(attend, (q, k, v))
    torch.cuda.set_sync_debug_mode("error")
    try:
        attend(q.detach().requires_grad_(), k, v)[0].sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    attend(q, k, v)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = attend(q, k, v)
        with pytest.raises(RuntimeError, match="warmup"):
            range_attn(q, k, v, *MIXED)
        with pytest.raises(RuntimeError, match="warmup"):
            attend(q, k, v, plan=RangePlan(*MIXED))
    q.neg_()
    graph.replay()
    torch.testing.assert_close(
        captured, range_attn(q, k, v, plan=attend.keywords["plan"], return_lse=True)
    )


@pytest.mark.gpu
@loops
def test_plans_of_one_shape_are_not_confused(loop):
    qkv = packed_qkv(GPU, 270, 260, heads=(2, 1))
    for start in (0, 3, 0):
        slices = ([(0, 270), (0, 9)], [(start, start + 200), (250, 260)], [0, 0])
        out = assert_ranges(GPU, *qkv, slices, loop)[0]
        assert torch.equal(range_attn(*qkv, plan=RangePlan(*slices, loop=loop)), out)


@pytest.mark.gpu
@loops
def test_planning_on_the_gpu_equals_planning_on_the_host(loop):
    slices = [torch.tensor(x) for x in random_slices(3000, 2000, 5000)]
    plans = (RangePlan(*(x.to(place) for x in slices), loop=loop) for place in ("cpu", "cuda"))
    tables = ([*itertools.chain(*filter(None, x._on(torch.device("cpu"))))] for x in plans)
    torch.testing.assert_close(*tables)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"plan": None}, ValueError, "q_ranges=None and plan=None"),
        ({"plan": None, "q_ranges": [(0, 1)]}, ValueError, "k_ranges=None and plan=None"),
        ({"q_ranges": [(0, 1)], "k_ranges": [(0, 1)]}, ValueError, "q_ranges has no effect"),
        ({"mask_types": 1}, ValueError, "mask_types has no effect"),
        ({"plan": [(0, 1)]}, TypeError, "plan must be a RangePlan, not list"),
        (
            {"plan": RangePlan([(0, 1), (2, 9)], [(0, 1)] * 2)},
            ValueError,
            r"q_ranges\[1\] = \[2, 9\] ends past the 8 tokens of q",
        ),
        (
            {"plan": None, "q_ranges": [(0, 1)], "k_ranges": [(0, 2**30)]},
            ValueError,
            r"k_ranges\[0\] = \[0, 1073741824\] ends past the 6 tokens of k",
        ),
        ({"softcap": -1.0}, ValueError, "softcap=-1.0 must lie between"),
        ({"sink": torch.zeros(2, 3)}, ValueError, r"sink has shape \(2, 3\)"),
        ({"sink": torch.zeros(7, 1, 2)}, ValueError, r"sink has shape \(7, 1, 2\)"),
        ({"sink": torch.zeros(2, dtype=torch.int32)}, TypeError, "sink has dtype torch.int32"),
        ({"deterministic": 1}, TypeError, "deterministic=1 must be True or False"),
        ({"backend": "ck"}, NotImplementedError, "backend='ck' cannot serve"),
    ],
)
def test_bad_calls_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        range_attn(
            *packed_qkv(CPU, 8, 6, heads=(2, 1)),
            **{"plan": RangePlan([(0, 8)], [(0, 6)]), **options},
        )
