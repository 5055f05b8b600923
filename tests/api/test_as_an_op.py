"""What PyTorch expects of a built-in op. Streams and graphs are in test_gpu.py."""

import contextvars
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import key_padding, random_pattern, random_qkv
from support.ops import Recording
from support.varlen import Batch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils._pytree import tree_map_only

import sparge_rocm
from sparge_rocm import SpargeConfig, attn
from sparge_rocm._core.options import GatherOptions
from sparge_rocm._ops import ranges

EXACTLY = {"atol": 0, "rtol": 0}
Q, K, V = random_qkv(130, 200, heads=(2, 1), dim=16, dtype=torch.float32)
PICKS = torch.randint(130, (130, 1, 5), generator=torch.Generator().manual_seed(0))
RANGES = torch.tensor([[0, 70], [70, 130]], dtype=torch.int32)


def packed(*tensors):
    return [x[0].transpose(0, 1)[:130] for x in tensors]


def with_plan(loop):
    plan = sparge_rocm.RangePlan(RANGES, RANGES, loop=loop)
    return lambda *qkv: sparge_rocm.range_attn(*packed(*qkv), plan=plan)


def mla(q, k, v):
    indices = PICKS[None].int()
    return sparge_rocm.sparse_mla(q, k, v, indices, q[..., :8], k[..., :8])


FUNCTIONS = {
    "attn": lambda *qkv: attn(*qkv, is_causal=True, config=SpargeConfig(topk=0.5, fill=False)),
    "short": attn,
    "general mask": lambda *qkv: attn(*qkv, torch.linspace(0, 1, 200).half()),
    "tiles": with_plan("q"),
    "streams": with_plan("k"),
    "index_attn": lambda *qkv: sparge_rocm.index_attn(*packed(*qkv), PICKS),
    "qsa_attn": lambda *qkv: sparge_rocm.qsa_attn(*packed(*qkv), PICKS[:, 0], block_size=4),
    "sparse_mla": mla,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_autocast_casts_mixed_inputs_as_it_does_sdpas_and_gradients_flow_back(name):
    leaves = [x.detach().requires_grad_() for x in (Q, K.half(), V.bfloat16())]
    with torch.autocast("cpu", torch.float16):
        out = FUNCTIONS[name](*leaves)
        assert out.dtype == sdpa(*leaves, enable_gqa=True).dtype
        gradients = torch.autograd.grad(out.sum(), leaves)
    expected = FUNCTIONS[name](*(x.half() for x in leaves))
    expected_gradients = torch.autograd.grad(expected.sum(), leaves)
    torch.testing.assert_close((out, gradients), (expected, expected_gradients), **EXACTLY)


def test_autocast_leaves_float64_alone_and_reaches_the_other_functions():
    with torch.autocast("cpu"):
        assert attn(Q.double(), K.double(), V.double(), topk=0.5).dtype == torch.float64
        assert sparge_rocm.backend_for(Q, K.half(), V, topk=0.5) == "torch"
        pattern = sparge_rocm.predict(Q, K.bfloat16(), topk=0.5)
    expected = sparge_rocm.predict(Q.bfloat16(), K.bfloat16(), topk=0.5)
    assert torch.equal(pattern.to_mask(), expected.to_mask())


def test_what_inference_mode_caches_serves_training_too(runner):
    q, k, v = runner.qkv(130, 400, heads=(2, 1))
    with torch.inference_mode():
        options = {"topk": [0.3141, 0.5926]}  # a table that no other test has put on the device
        expected = runner.attn(q.clone(), k, v, **options)
    torch.testing.assert_close(
        runner.attn(q.requires_grad_(), k, v, **options), expected, **EXACTLY
    )


@pytest.fixture(scope="module")
def op_calls():
    leaves = [x.detach().requires_grad_() for x in (Q, K, V)]
    space = torch.empty(2**12, dtype=torch.uint8)
    types = torch.tensor([0, 1], dtype=torch.int32)
    with Recording() as recording:
        for name in ("attn", "index_attn", "qsa_attn"):
            FUNCTIONS[name](*leaves).sum().backward()
        attn(*(x.transpose(1, 2) for x in (Q, K, V)), topk=0.5, layout="bshd", workspace=space)
        sparge_rocm.predict(Q, K, config=SpargeConfig(topk=0.5, regroup=True))
        sparge_rocm.qsa_select(*packed(Q, K), block_size=4, budget=8)
        sparge_rocm.attn_varlen(**Batch([(130, 200), (1, 9)]).paged(), topk=0.5, workspace=space)
        given = ranges.Unplanned(
            *packed(*leaves), RANGES, RANGES, types, GatherOptions("auto", 0.3)
        )
        ranges._attn(given)[0].sum().backward()  # as under torch.compile
    return recording.calls


OPS = sorted(x for x in torch._C._dispatch_get_all_op_names() if x.startswith("sparge_rocm::"))


@pytest.mark.parametrize("name", OPS)
def test_every_op_passes_opcheck(op_calls, name):
    op, arguments = op_calls[name]
    differentiable = name.split("::")[1] in ("attn", "gather_attn", "range_attn")

    def leaf(x):
        return x.detach().requires_grad_(differentiable and x.is_floating_point())

    torch.library.opcheck(op, tree_map_only(torch.Tensor, leaf, arguments))


def assert_one_graph(call, inputs, backend):
    torch.compiler.reset()
    compiled = torch.compile(call, backend=backend, fullgraph=True, dynamic=True)
    for stance, arguments in zip(("default", "fail_on_recompile"), inputs, strict=True):
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(*arguments), call(*arguments), **EXACTLY)


def test_one_compiled_graph_serves_every_length(runner):
    def call(q, k, v):
        return attn(q, k, v, is_causal=True, topk=0.5, backend=runner.backend, return_lse=True)

    on_gpu = runner.device == "cuda"
    lengths = (4096, 5000) if on_gpu else (130, 300)
    inputs = [
        [x.clone(memory_format=torch.contiguous_format) for x in runner.qkv(n, heads=(2, 1))]
        for n in lengths
    ]
    with runner.active():
        assert_one_graph(call, inputs, "inductor" if on_gpu else "aot_eager")


SETTINGS = {
    "numbers": lambda k: {"topk": 0.4, "scale": 0.3, "window": (150, 20), "dropout_p": 0.0},
    "config": lambda k: {"config": SpargeConfig(cdf=[0.5, 0.9], dense_tokens=[(-9, None)])},
    "padding": lambda k: {"attn_mask": key_padding(k, (3, 99)), "align": "bottom_right"},
    "short": lambda k: {"is_causal": True},
    "general mask": lambda k: {"attn_mask": k[..., 0, None].mT + 0, "is_causal": True},
    "pattern": lambda k: {"pattern": random_pattern(k.expand(1, 2, -1, -1), k, 0.7)},
    "workspace": lambda k: {"topk": 0.5, "workspace": torch.empty(999, dtype=torch.uint8)},
}


@pytest.mark.default_cases(r"numbers|config|pattern")
@pytest.mark.parametrize("name", SETTINGS)
def test_settings_may_be_arguments_of_the_compiled_function(name):
    inputs = [
        [
            x.clone(memory_format=torch.contiguous_format)
            for x in random_qkv(n, heads=(2, 1), dim=16)
        ]
        for n in (300, 530)
    ]
    inputs = [(*tensors, SETTINGS[name](tensors[1])) for tensors in inputs]
    assert_one_graph(lambda q, k, v, settings: attn(q, k, v, **settings), inputs, "aot_eager")


def test_a_workspace_of_the_stated_size_works_at_any_address_and_a_smaller_one_raises(runner):
    q, k, v = runner.qkv(130, 400)
    with runner.active():
        size = sparge_rocm.workspace_size(q, k, v, topk=0.5, backend=runner.backend)
    space = torch.full((size + 2,), 255, dtype=torch.uint8, device=q.device)
    result = runner.attn(q, k, v, topk=0.5, workspace=space[1:-1])
    torch.testing.assert_close(result, runner.attn(q, k, v, topk=0.5), atol=0, rtol=0)
    assert space[[0, -1]].tolist() == [255, 255]
    with pytest.raises(ValueError, match=f"needs {size}"):
        runner.attn(q, k, v, topk=0.5, workspace=space[3:])


def test_a_short_call_compiles_to_sdpa_and_still_says_so(notices):
    compiled = torch.compile(attn, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(Q, K, V), sdpa(Q, K, V, enable_gqa=True))
    assert "shorter than min_tokens" in notices.text


def test_threads_share_first_calls_and_repeated_ones(runner):
    count, rounds = (8, 20) if runner.device == "cuda" else (2, 1)
    inputs = [runner.qkv(131 + seed % 2, 401, heads=(2, 1), seed=seed) for seed in range(count)]

    def work(tensors):
        stream = torch.cuda.Stream() if runner.device == "cuda" else None
        with torch.cuda.stream(stream):
            options = {"topk": [0.27, 0.58], "backend": runner.backend}
            results = [attn(*tensors, **options) for _ in range(rounds)]
            return torch.stack(results).cpu()

    with runner.active(), ThreadPoolExecutor(count) as pool:
        futures = [pool.submit(contextvars.copy_context().run, work, x) for x in inputs]
        results = [future.result() for future in futures]
        torch.testing.assert_close(results, [work(x) for x in inputs], **EXACTLY)
