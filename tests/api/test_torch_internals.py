"""With none of torch's private functions, the public fallbacks give the same results."""

import runpy
from unittest import mock

import pytest
import torch
from support import assert_attends, random_qkv

import sparge_rocm
from sparge_rocm._core import torch_internals
from sparge_rocm.backends.torch import block_fwd


@pytest.fixture(scope="module")
def fallbacks():
    with mock.patch("operator.attrgetter", side_effect=AttributeError):
        return runpy.run_path(torch_internals.__file__)


def test_every_call_then_takes_the_dispatcher(fallbacks):
    assert torch_internals.can_skip_dispatcher([torch.ones(1), None])
    assert not fallbacks["can_skip_dispatcher"]([torch.ones(1), None])


def test_an_assertion_is_then_checked_at_once(fallbacks):
    fallbacks["assert_async"](torch.tensor(True), "fine")
    with pytest.raises(ValueError, match="malformed"):
        fallbacks["assert_async"](torch.tensor(False), "malformed")


def test_a_backward_pass_is_still_noticed(fallbacks):
    seen, x = [fallbacks["backward_pass"]()], torch.ones((), requires_grad=True)
    x.register_hook(lambda grad: seen.append(fallbacks["backward_pass"]()))
    x.exp().backward()
    assert seen == [-1, 0]


def test_checkpoints_are_then_refused(fallbacks):
    with pytest.raises(NotImplementedError, match="cannot follow gradient checkpoints"):
        fallbacks["function_modes"]()


def test_the_cpu_then_writes_its_scores_out(fallbacks, monkeypatch):
    assert fallbacks["cpu_flash_attention"] is None
    monkeypatch.setattr(block_fwd, "cpu_flash_attention", None)
    q, k, v = random_qkv(300)
    arguments = {"topk": 1.0, "is_causal": True}
    assert_attends(sparge_rocm.attn(q, k, v, return_lse=True, **arguments), q, k, v, **arguments)


def test_a_subclass_still_reaches_its_metadata(monkeypatch):
    class Lazy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            return torch_internals.call_on_base_class(function, cls, arguments, keywords or {})

    lazy = torch.ones(2, 3).as_subclass(Lazy)
    monkeypatch.delattr(torch._C, "DisableTorchFunctionSubclass")
    assert (lazy.shape, lazy.dim()) == ((2, 3), 2)


@pytest.mark.gpu
def test_streams_and_devices(fallbacks):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert (
            fallbacks["current_stream"](0)
            == torch_internals.current_stream(0)
            == stream.cuda_stream
        )
        fallbacks["keep_gpu_busy"](1)
    assert fallbacks["leave_device"](fallbacks["enter_device"](0)) == 0
