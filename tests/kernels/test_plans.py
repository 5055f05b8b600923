"""The plan cache: a repeated call plans nothing, and a plan serves all that share its key."""

import gc
import sys
import weakref
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
from support import key_padding, random_pattern, random_qkv
from support.plans import planning_afresh
from support.runners import Runner

import sparge_rocm
from sparge_rocm import _C, SpargeConfig
from sparge_rocm.backends import dispatch
from sparge_rocm.backends.triton import internals, launch
from sparge_rocm.backends.triton.late import STREAM, Late, assemble
from sparge_rocm.emulator import emulate

CK, TRITON = Runner("ck", "emulator"), Runner("triton", "emulator")
ON_GPU = pytest.param(Runner("triton", "gpu"), marks=pytest.mark.gpu)
EXACTLY = {"atol": 0, "rtol": 0}
MAX_CALLS = 60


def calls_of(function):
    """The Python functions that it calls, bar the emulator's, which stands for a driver."""
    python, hidden = Counter(), 0

    def note(frame, event, argument):
        nonlocal hidden
        if event == "call" and (hidden or "sparge_rocm/emulator" in frame.f_code.co_filename):
            hidden += 1
        elif event == "call":
            python[frame.f_code.co_name] += 1
        elif event == "return" and hidden:
            hidden -= 1

    gc.disable()  # a collection may call anything
    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
        gc.enable()
    return python


def kinds(q, k):
    return {
        "topk": {"topk": 0.5},
        "the default rule": {"config": SpargeConfig(min_tokens=0), "is_causal": True},
        "per head": {"topk": [0.3, 0.6], "scale": 0.2, "return_lse": True},
        "masks": {"topk": 0.5, "attn_mask": key_padding(k, (0, 300)), "window": (200, 100)},
        "pattern": {"pattern": random_pattern(q, k)},
        "regrouped": {"config": SpargeConfig(topk=0.5, regroup=True)},
        "workspace": {"topk": 0.5, "workspace": q.new_empty(2**20, dtype=torch.uint8)},
    }


@pytest.mark.default_cases(r"default rule|pattern")
@pytest.mark.parametrize("runner", [CK, TRITON, ON_GPU], ids=str)
@pytest.mark.parametrize(
    "kind", ["topk", "the default rule", "per head", "masks", "pattern", "regrouped", "workspace"]
)
def test_a_repeated_call_plans_nothing_and_makes_few_python_calls(runner, kind):
    q, k, v = runner.qkv(20, 400, heads=(2, 1))
    options = {**kinds(q, k)[kind], "backend": runner.backend}
    with runner.active():
        sparge_rocm.attn(q, k, v, **options)
        python = calls_of(lambda: sparge_rocm.attn(q, k, v, **options))
    assert not {"unsupported", "plan", "_record", "_load"} & set(python)
    assert python.total() <= MAX_CALLS, python


def test_one_call_into_the_extension_queues_all_of_cks_stages():
    q, k, v = random_qkv(20, 400)
    with emulate() as gpu, mock.patch.object(_C.Plan, "launch") as queue:
        sparge_rocm.attn(q, k, v, topk=0.5, backend="ck")
    assert (queue.call_count, gpu.launches) == (1, [])
    with emulate() as gpu:
        sparge_rocm.attn(q, k, v, topk=0.5, backend="ck")
    assert len(gpu.launches) == 5


def mla_operands(runner, seq_k):
    q, k, v = runner.qkv(2, seq_k, batch=2, heads=(4, 2))
    indices = torch.randint(seq_k, (2, 2, 1, 32), generator=torch.Generator().manual_seed(0))
    return q, k, v, indices.to(runner.device), q[..., :16], k[:, :1, :, :16]


@pytest.mark.parametrize("runner", [CK, TRITON, ON_GPU], ids=str)
def test_so_does_a_repeated_gather(runner):
    operands = mla_operands(runner, 100)
    with runner.active():
        sparge_rocm.sparse_mla(*operands, backend=runner.backend)
        python = calls_of(lambda: sparge_rocm.sparse_mla(*operands, backend=runner.backend))
    assert not {"unsupported", "plan", "_record"} & set(python)
    assert python.total() <= MAX_CALLS, python


@pytest.mark.parametrize("runner", [CK, TRITON], ids=str)
def test_and_so_do_planned_ranges(runner):
    operands = [x[0].transpose(0, 1) for x in runner.qkv(70, dtype=torch.bfloat16)]
    options = {"plan": sparge_rocm.RangePlan([(0, 70)], [(0, 70)], loop="q")}
    with runner.active():
        sparge_rocm.range_attn(*operands, **options, backend=runner.backend)
        python = calls_of(
            lambda: sparge_rocm.range_attn(*operands, **options, backend=runner.backend)
        )
    assert not {"unsupported", "plan", "_record", "_load"} & set(python)
    assert python.total() <= MAX_CALLS, python


def assert_one_plan_serves(lengths, call):
    """Each length gets, from the first one's plans, what it gets from plans of its own."""
    with planning_afresh():
        call(lengths[0])
        with mock.patch.object(dispatch, "_choose", side_effect=AssertionError("it planned again")):
            replayed = [call(length) for length in lengths[1:]]
    for length, result in zip(lengths[1:], replayed, strict=True):
        with planning_afresh():
            torch.testing.assert_close(result, call(length), **EXACTLY)


@pytest.mark.parametrize(
    ("copies", "settings"),
    [
        (True, {}),
        (False, {"quant": "int8_fp8"}),
        (True, {"predictor": "mean", "fill": False, "sim_threshold": 0.3}),
    ],
    ids=str,
)
def test_a_growing_k_keeps_its_plan(runner, copies, settings):
    """As a cache that is copied at each step, whose strides grow too, or as a slice of one."""
    q, *cache = runner.qkv(3, 512, batch=2, heads=(2, 2))
    mask = key_padding(cache[0], (0, 512), (5, 512))
    options = {"config": SpargeConfig(topk=0.3, **settings), "backend": runner.backend}
    options |= {"window": (380, 0), "align": "bottom_right", "return_lse": True}

    def call(length):
        tensors = (*(x[:, :, :length] for x in cache), mask[..., :length])
        k, v, real = (x.contiguous() if copies else x for x in tensors)
        return sparge_rocm.attn(q, k, v, real, **options)

    with runner.active():
        assert_one_plan_serves([385, 386, 511], call)


@pytest.mark.parametrize("runner", [CK, TRITON, ON_GPU], ids=str)
@pytest.mark.parametrize("function", ["sparse_mla", "qsa_attn"])
def test_a_growing_k_keeps_the_plan_of_a_gather(runner, function):
    q, k, v, indices, qpe, kpe = mla_operands(runner, 256)

    def call(length):
        keys, values, positional = (x[:, :, :length].contiguous() for x in (k, v, kpe))
        options = {"backend": runner.backend, "return_lse": True}
        if function == "qsa_attn":
            packed = (x[0].transpose(0, 1) for x in (q, keys, values))
            return sparge_rocm.qsa_attn(*packed, indices[0, :, 0, :4], block_size=4, **options)
        return sparge_rocm.sparse_mla(
            q, keys, values, indices, qpe, positional, align="bottom_right", **options
        )

    with runner.active():
        assert_one_plan_serves([129, 130, 200, 255], call)


def test_a_thousand_steps_of_a_growing_k_make_few_plans():
    q, k, v = random_qkv(1, 2000, dtype=torch.float32)
    with planning_afresh():
        for length in range(1000, 2000):
            sparge_rocm.workspace_size(
                q, *(x[:, :, :length].contiguous() for x in (k, v)), topk=0.5
            )
        assert dispatch.plan_slot.cache_info().currsize <= 2 * (1000 // 128 + 2)


def test_the_cache_is_bounded_and_keeps_what_is_in_use():
    q, k, v = random_qkv(dispatch.MAX_PLANS + 50, 8, dtype=torch.float32)
    with (
        planning_afresh(),
        mock.patch.object(dispatch, "_choose", wraps=dispatch._choose) as choose,
    ):
        for length in range(1, q.shape[2]):
            for queries in (q, q[:, :, :length]):
                sparge_rocm.workspace_size(queries, k, v, topk=0.5)
        assert dispatch.plan_slot.cache_info().currsize == dispatch.MAX_PLANS
    assert choose.call_count == q.shape[2]


def test_a_plan_keeps_no_tensor_and_tells_apart_those_that_were_one(runner):
    q, k, v = (x.contiguous() for x in runner.qkv(140, heads=(1, 1)))
    options = {"topk": 0.5, "backend": runner.backend, "return_lse": True}
    with runner.active():
        same = q.clone()
        memory = weakref.ref(same.untyped_storage())
        sparge_rocm.attn(same, same, same, **options)
        del same
        assert memory() is None
        replayed = sparge_rocm.attn(q, k, v, **options)
    with planning_afresh():
        torch.testing.assert_close(replayed, runner.attn(q, k, v, topk=0.5), **EXACTLY)


def test_alignment_and_the_size_of_a_storage_tell_plans_apart():
    q = torch.empty(1, 1, 8, 64, dtype=torch.float16)
    small, large = (torch.empty(size, dtype=torch.float16) for size in (1024, 2**30))
    with planning_afresh():
        for storage in (small, small[1:], small[8:], large):
            sparge_rocm.workspace_size(q, storage[:512].view(q.shape), q, topk=0.5)
        assert dispatch.plan_slot.cache_info().currsize == 3


def test_a_launch_may_not_take_a_tensor_that_the_plan_cannot_find_again():
    q, stray = torch.zeros(4), torch.zeros(4)
    recorder = launch.Recorder(None, (), [], q, {}, directly=False)
    with pytest.raises(AssertionError, match="could not find again"):
        recorder._address(stray)


@pytest.mark.parametrize("vendor", ["amd", "nvidia"])
def test_a_direct_launch_passes_what_tritons_own_launcher_would(vendor, monkeypatch):
    """The launcher is Triton's. Only its C function, which needs the GPU, is a stand-in."""
    driver = pytest.importorskip(f"triton.backends.{vendor}.driver")
    launcher = object.__new__(driver.HIPLauncher if vendor == "amd" else driver.CudaLauncher)
    scratch = {f"{x}_scratch_{y}": 0 for x in ("global", "profile") for y in ("size", "align")}
    seen = []
    vars(launcher).update(scratch, launch_cooperative_grid=False, launch_pdl=False, num_ctas=1)
    # What Triton 3.9's launchers read as well
    vars(launcher).update(
        warp_size=64, gsan_enabled=False, arg_annotations=[], kernel_signature=b""
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", mock.Mock())
    launcher.launch = lambda *values: seen.append(values)
    compiled = mock.MagicMock(run=launcher, function=77, packed_metadata=(4, 1, 0))
    compiled.metadata = SimpleNamespace(**scratch)
    arguments = [(Late(abs, -4096), 64), None, Late(abs, STREAM)]

    assemble([internals.launch_step(compiled, 9, arguments)])(None, [], None, 5)
    launcher(9, 1, 1, 5, 77, (4, 1, 0), None, None, None, (4096, 64), None, 5)
    assert seen[0] == seen[1]

    del launcher.launch  # as in a Triton whose launcher is built otherwise
    assemble([internals.launch_step(compiled, 9, arguments)])(None, [], None, 5)
    compiled[9, 1, 1].assert_called_once_with((4096, 64), None, 5, stream=5)


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["public launcher", "profiler hook"])
def test_the_fallbacks_give_the_same_bits(way, monkeypatch):
    runner, launched = Runner("triton", "gpu"), []
    q, k, v = runner.qkv(700, heads=(4, 2), dim=128)
    expected = runner.attn(q, k, v, topk=0.5)
    if way == "public launcher":
        monkeypatch.setattr(internals, "_direct_step", mock.Mock(side_effect=AttributeError))
    else:
        monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [launched.append])
    with planning_afresh():
        torch.testing.assert_close(runner.attn(q, k, v, topk=0.5), expected, **EXACTLY)
    assert bool(launched) == (way == "profiler hook")
