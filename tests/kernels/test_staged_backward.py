"""The staged gather backward pass, which these tests also give heads that are narrow and cheap."""

import contextlib
import functools
from unittest import mock

import pytest
import test_gather_not_finite as not_finite
import test_index_attn as indexed
import test_sparse_mla as mla
import torch
from support.compiling import GFX942, SM90, assert_fit_gfx942, assert_fits_hopper, on_target
from support.gradients import assert_differentiates
from support.indices import counts_of
from support.plans import planning_afresh
from support.runners import Runner
from test_gather import compile_call, listed

from sparge_rocm._core.key_index import KeyIndex
from sparge_rocm._core.options import GatherOptions
from sparge_rocm._core.problem import GatherProblem, Grads
from sparge_rocm._ops import gather
from sparge_rocm.backends import dispatch
from sparge_rocm.backends.triton.gather import staged_bwd

EMULATOR = Runner("triton", "emulator")
GPU = pytest.param(Runner("triton", "gpu"), marks=pytest.mark.gpu)
on_triton = pytest.mark.parametrize("runner", [EMULATOR, GPU], ids=str)

SHORT_LIST = 2 * 16 * 128 * 2  # the bytes of P and dS for up to 16 rows and 128 keys


@contextlib.contextmanager
def staging(scratch=staged_bwd.MAX_SCRATCH):
    plan = mock.Mock(wraps=staged_bwd.plan)
    changes = {"plan": plan, "_pays": lambda *_: True, "MAX_SCRATCH": scratch}
    with planning_afresh(), mock.patch.multiple(staged_bwd, **changes):
        yield
    assert plan.called


@on_triton
@pytest.mark.parametrize(
    "test",
    [
        functools.partial(indexed.test_it_attends_over_the_listed_keys, deterministic=False),
        functools.partial(indexed.test_it_attends_over_the_listed_keys, deterministic=True),
        functools.partial(
            indexed.test_keys_that_nobody_lists_may_hold_anything, deterministic=False
        ),
        functools.partial(
            indexed.test_a_gradient_that_is_not_finite_reaches_only_its_keys, deterministic=True
        ),
        functools.partial(
            indexed.test_deterministic_sums_do_not_depend_on_the_order_of_the_queries
        ),
        functools.partial(mla.test_gradients_of_all_five_operands),
    ],
    ids=lambda test: test.func.__name__.removeprefix("test_"),
)
def test_it_keeps_the_promises_of_the_single_kernel_over_several_rounds(runner, test):
    with staging(4 * SHORT_LIST):
        test(runner)


@on_triton
def test_values_that_are_not_finite_show_where_they_are_seen_and_nowhere_else(runner):
    tests = not_finite.TestEveryFunction()
    with staging():
        tests.test_what_no_query_sees_may_hold_anything(runner, "index_attn")
        tests.test_what_a_row_sees_shows_and_all_that_stays_finite_is_right(runner, "index_attn")


@on_triton
def test_batches_of_ragged_heads_whose_rows_fill_more_than_a_tile(runner):
    """The values end within a step, and the gradient of k has a narrow last part."""
    q, k, _ = runner.qkv(2, 90, batch=2, heads=(130, 1), dim=136, dtype=torch.half)
    indices = torch.randint(-9, 99, (2, 2, 1, 130), generator=torch.Generator().manual_seed(0))
    index, options = KeyIndex(indices.to(q.device)), GatherOptions("triton", 0.1, softcap=3.0)

    def attend(q, k, v):
        return gather.attn(GatherProblem(q, k, v, None, None, index, options))

    counts = counts_of(indices, 90).transpose(1, 2)
    with staging(3 * 16 * SHORT_LIST), runner.active():
        assert_differentiates(attend, q, k, k[..., :72], counts, scale=0.1, softcap=3.0)


@pytest.mark.parametrize(
    ("heads", "dim", "staged"),
    [(16, 576, True), (128, 256, True), (64, 256, False), (256, 128, False)],
    ids=str,
)
@pytest.mark.parametrize("target", [GFX942, SM90], ids=lambda target: str(target.arch))
def test_it_takes_the_heads_that_leave_one_kernel_few_rows(target, heads, dim, staged):
    with on_target(target):
        assert (staged_bwd.unsupported(backward_problem(4, heads, dim, 64)) is None) == staged


def backward_problem(queries, heads, dim, width):
    """Its tensors take no memory."""

    def blank(*shape, dtype=torch.bfloat16):
        return torch.zeros(shape[-1], dtype=dtype).expand(shape)

    q, k, lse = (
        blank(1, heads, queries, dim),
        blank(1, 1, 64, dim),
        blank(1, heads, queries).float(),
    )
    index, options = (
        KeyIndex(blank(queries, 1, width, dtype=torch.int32)),
        GatherOptions("triton", 1.0),
    )
    return GatherProblem(q, k, k, None, None, index, options, grads=Grads(q, lse, q, lse))


@pytest.mark.parametrize(
    ("queries", "width", "most"),
    [(1, 2048, 2 * 2**20), (2**16, 2048, 2**30 + 2**24), (1, 2**22, 2**20)],
    ids=["small", "many queries", "a list too long to stage"],
)
def test_the_workspace_is_bounded(queries, width, most):
    with on_target(GFX942):
        assert (
            dispatch.workspace_size("gather_bwd", backward_problem(queries, 128, 576, width))
            <= most
        )


def test_the_latent_form_fits_on_hopper_at_any_length(tmp_path):
    short, long = (
        compile_call(SM90, 128, 576, 512, listed(tokens, width), tokens, only="gather_bwd")
        for tokens, width in ((16, 64), (3, 1001))
    )
    assert [kernel.hash for kernel in short.values()] == [kernel.hash for kernel in long.values()]
    for kernel in short.values():
        assert " 0 bytes spill stores" in assert_fits_hopper(kernel, tmp_path)


@pytest.mark.full
def test_a_deterministic_latent_call_fits_on_gfx942():
    kernels = compile_call(GFX942, 128, 576, 512, listed(4), 4, "gather_bwd", deterministic=True)
    assert_fit_gfx942(kernels)
