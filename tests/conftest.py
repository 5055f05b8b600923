import gc
import os

import pytest
import torch
from support import selection
from support.runners import GPU_RUNNERS, RUNNERS
from triton.runtime.jit import DependenciesFinder

from sparge_rocm._core import tuning, util
from sparge_rocm.backends import dispatch

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _cache_keys_that_ignore_the_order_of_tests():
    """Triton 3.6 hashes a callee's constants only if it has met that callee before."""
    update = DependenciesFinder._update_hash
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            DependenciesFinder, "_update_hash", lambda self, f: f.cache_key and update(self, f)
        )
        yield


@pytest.fixture(scope="session", autouse=True)
def _untimed_device(tmp_path_factory):
    """The user's own timings would move the break-even, which the reference takes as fixed."""
    empty = tmp_path_factory.mktemp("tuning")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "_root", lambda: empty)
        yield


def pytest_runtest_teardown():
    """Workers share a GPU, so none keeps the gigabytes that one test needed."""
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**31:
        torch.cuda.empty_cache()


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    gc.freeze()  # or every full collection walks all that the libraries have imported
    selection.mark_full(items, are_complete=not any("[" in x for x in config.args))
    selection.mark_either_chip(items)
    selection.mark_triton(items)
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(params=RUNNERS, ids=str)
def runner(request):
    """Every back end, in every place where it can run."""
    return request.param


@pytest.fixture(params=GPU_RUNNERS, ids=str)
def gpu_runner(request):
    return request.param


@pytest.fixture
def notices(caplog):
    """The log, with nothing said yet."""
    util._warned.clear()
    dispatch.plan_slot.cache_clear()
    return caplog
