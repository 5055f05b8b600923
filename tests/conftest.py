import os

import pytest
import torch
from support.runners import GPU_RUNNERS, RUNNERS

from sparge_rocm import _notice

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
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
    _notice._said.clear()
    return caplog
