"""A checkpoint must give the gradients of the same program without one."""

import concurrent.futures
import functools
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from test_redirect_sdpa import Attention
from test_transformers import batch, register
from test_transformers import tiny as language_model
from torch.utils.checkpoint import checkpoint

from sparge_rocm import SpargeConfig
from sparge_rocm.integrations import redirect_sdpa

SPARSE = SpargeConfig(topk=0.3, block_m=64, block_n=64, fill=False)
WIDER = SpargeConfig(topk=0.7, block_m=64, block_n=64, fill=False)


class Recomputed(torch.autograd.Function):
    """A checkpoint that is not torch's, as training frameworks have."""

    @staticmethod
    def forward(ctx, function, *inputs):
        ctx.function, ctx.inputs = function, inputs
        with torch.no_grad():
            return function(*inputs)

    @staticmethod
    def backward(ctx, *grads):
        inputs = torch.utils.checkpoint.detach_variable(ctx.inputs)
        with torch.enable_grad():
            torch.autograd.backward(ctx.function(*inputs), grads)
        return None, *(getattr(x, "grad", None) for x in inputs)


def plain(function, *inputs):
    return function(*inputs)


CHECKPOINTS = {
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "non-reentrant": functools.partial(checkpoint, use_reentrant=False),
    "foreign": Recomputed.apply,
}
every_checkpoint = pytest.mark.parametrize("wrap", CHECKPOINTS.values(), ids=CHECKPOINTS)


@pytest.fixture(autouse=True)
def _training(_inference):
    with torch.enable_grad():
        yield


@pytest.fixture
def x():
    return (0.5 * torch.randn(1, 2, 320, 8)).requires_grad_()


def gradient(out, x, **options):
    x.grad = None
    out.square().sum().backward(**options)
    return x.grad


def gradient_on_a_thread(out, x):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.enable_grad()(gradient), out, x).result()


def attend(x):
    return x + F.scaled_dot_product_attention(x, x.flip(-1), x)


class Model(torch.nn.Module):
    """Calls in modules and of its own, with checkpoints in a row and within each other."""

    def __init__(self, wrap):
        super().__init__()
        self.wrap, self.first, self.second = wrap, Attention(), Attention(calls=2)

    def forward(self, x):
        x = self.wrap(lambda x: attend(self.first(x)), attend(x))
        return attend(self.wrap(lambda x: self.wrap(self.second, attend(x)), x))


NAMINGS = {
    "unnamed": lambda model: {},
    "numbered": lambda model: {"dense_layers": [2, 4], "configs": {1: WIDER}, "report": True},
    "paths": lambda model: {
        "model": model,
        "dense_layers": ["second:1", "Model:1"],
        "configs": {"first": WIDER},
        "report": True,
    },
}


@every_checkpoint
@pytest.mark.parametrize("naming", NAMINGS)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_redirect_is_recomputed_wherever_backward_runs(wrap, naming, x):
    exact, model = Model(plain), Model(wrap)
    with redirect_sdpa(config=SPARSE, **NAMINGS[naming](exact)) as expected_layers:
        expected = gradient(exact(x), x)
    assert not torch.allclose(expected, gradient(exact(x), x), rtol=0.01)

    for backward in (gradient, gradient_on_a_thread):
        with redirect_sdpa(config=SPARSE, **NAMINGS[naming](model)):
            torch.testing.assert_close(backward(model(x), x), expected)
        with redirect_sdpa(config=SPARSE, **NAMINGS[naming](model)) as layers:
            out = model(x)
        with redirect_sdpa(config=WIDER):
            torch.testing.assert_close(backward(out, x), expected)
        if naming != "unnamed":
            assert layers.densities == expected_layers.densities
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@every_checkpoint
def test_blocks_may_lie_inside_a_checkpoint_or_only_round_backward(wrap, x):
    def partly_sparse(x):
        with redirect_sdpa(config=SPARSE, dense_layers=[1], report=True) as layers:
            x = attend(attend(x))
        assert len(layers.densities) == 2
        return attend(x)

    expected, out = gradient(partly_sparse(x), x), wrap(partly_sparse, x)
    with redirect_sdpa(config=WIDER):
        torch.testing.assert_close(gradient(out, x), expected)
        expected, out = gradient(partly_sparse(x), x), wrap(partly_sparse, x)
    torch.testing.assert_close(gradient(out, x), expected)


@every_checkpoint
def test_a_graph_can_be_recomputed_twice_and_records_once(wrap, x):
    model = Attention(calls=2)
    with redirect_sdpa(config=SPARSE, dense_layers=[1]):
        expected = gradient(model(x), x)
    with redirect_sdpa(config=SPARSE, dense_layers=[1]):
        out = wrap(model, x)
    for _ in range(2):
        torch.testing.assert_close(gradient(out, x, retain_graph=True), expected)
    with redirect_sdpa(model, config=SPARSE, record=True) as layers:
        gradient(wrap(model, x), x)
    assert [len(samples) for samples in layers.samples.values()] == [1, 1]


@every_checkpoint
def test_a_failed_recomputation_leaves_nothing_behind(wrap, x):
    def fails_again(x, calls):
        next(calls)
        return attend(x)

    dense, function = attend(x), functools.partial(fails_again, calls=(1 / n for n in (1, 0)))
    with redirect_sdpa(config=SPARSE):
        out = wrap(function, x)
    with pytest.raises(ZeroDivisionError):
        gradient(out, x)
    assert torch.equal(attend(x), dense)


def test_a_function_that_cannot_be_followed_is_named(x, notices):
    class Hidden(torch.autograd.Function):
        forward = staticmethod(attend)
        setup_context = staticmethod(lambda ctx, inputs, output: None)

    with redirect_sdpa(config=SPARSE):
        Hidden.apply(x)
    assert "attend in" in notices.text and "takes no ctx" in notices.text


def test_a_foreign_checkpoint_is_freed_without_the_collector(x):
    gc.disable()
    try:
        with redirect_sdpa(config=SPARSE):
            node = weakref.ref(Recomputed.apply(attend, x).grad_fn)
        assert node() is None
    finally:
        gc.enable()


@pytest.mark.default_cases(r"^non")
@every_checkpoint
def test_a_compiled_module_inside_a_checkpoint_is_recomputed_sparse(wrap, x):
    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    with redirect_sdpa(config=SPARSE):
        expected, out = gradient(attend(x), x), wrap(compiled, x)
    torch.testing.assert_close(gradient(out, x), expected)


@pytest.mark.parametrize(("reentrant", "dense_layers"), [(True, []), (False, [1])])
def test_a_checkpoint_inside_a_compiled_function_runs_sparse(reentrant, dense_layers, x):
    torch.compiler.reset()

    @torch.compile(backend="aot_eager")
    def compiled(x):
        return attend(checkpoint(attend, x, use_reentrant=reentrant))

    with redirect_sdpa(config=SPARSE, dense_layers=dense_layers):
        expected = gradient(attend(attend(x)), x)
    with redirect_sdpa(config=SPARSE, dense_layers=dense_layers):
        out = compiled(x)
    torch.testing.assert_close(gradient(out, x), expected)


def test_a_checkpoint_that_may_not_break_the_graph_runs_dense_and_says_so(x, notices):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: checkpoint(attend, x, use_reentrant=False), backend="aot_eager", fullgraph=True
    )
    with redirect_sdpa(config=SPARSE):
        found = gradient(compiled(x), x)
    torch.testing.assert_close(found, gradient(attend(x), x))
    assert "inside a checkpoint is not redirected" in notices.text


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.filterwarnings("ignore:.gradient_checkpointing_enable")
def test_transformers_recomputes_with_the_settings_of_the_forward_pass(reentrant):
    inputs, found = batch((0, 600), (140, 600), tokens=600), []
    for checkpoints in (False, True):
        layers = register(config=SPARSE, dense_layers=[0], report=True)
        model = language_model("llama").train()
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        out = model(**inputs, use_cache=False).last_hidden_state[..., 0]
        register(config=WIDER)
        found.append((gradient(out, model.embed_tokens.weight), layers._log._calls))
    torch.testing.assert_close(found[1], found[0])


@every_checkpoint
@pytest.mark.parametrize("whole", [False, True], ids=["blocks", "whole"])
def test_diffusers_recomputes_each_step_as_it_ran(wrap, whole, notices):
    pytest.importorskip("diffusers")
    from tiny_diffusers import cogvideox, tiny

    from sparge_rocm.integrations.diffusers import patch

    def text_gradient(wrap):
        model, _ = tiny(cogvideox)
        video, text = torch.randn(1, 2, 4, 32, 24), torch.randn(1, 70, 8, requires_grad=True)
        if not whole:
            model.enable_gradient_checkpointing(wrap)

        def step(timestep):
            def run(text):
                return model(video, text, torch.tensor([timestep])).sample

            return (wrap if whole else plain)(run, text)

        unpatched = step(900)
        with patch(model, config=SPARSE, dense_steps=2):
            first = gradient(unpatched + step(900), text)
            out = step(600) + step(300)  # recomputing 900 has not begun a new run
        return first, gradient(out, text)

    torch.testing.assert_close(text_gradient(wrap), text_gradient(plain))
    # Only torch's own checkpoints are seen to begin in a model without a patch.
    assert ("not seen to begin" in notices.text) == (wrap is CHECKPOINTS["foreign"])


@pytest.mark.gpu
@every_checkpoint
def test_on_a_gpu_autograds_own_thread_recomputes_sparse(wrap):
    x = (0.5 * torch.randn(1, 2, 1024, 64, device="cuda")).bfloat16().requires_grad_()
    model, found = Attention(calls=2), []
    for run in (plain, wrap):
        with redirect_sdpa(model, config=SPARSE, dense_layers=["Attention:1"]):
            out = run(model, x)
        found.append(gradient(out, x).float())
    assert (found[1] - found[0]).abs().sum() < 0.01 * found[0].abs().sum()
