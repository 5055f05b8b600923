"""Marks that run a test's `runner` on the Triton back end alone."""

import pytest

from support.runners import GPU_RUNNERS, Runner

EMULATED = Runner("triton", "emulator")
_ON_GPUS = [x for x in GPU_RUNNERS if x.values[0].backend == "triton"]

everywhere = pytest.mark.parametrize("runner", [EMULATED, *_ON_GPUS], ids=str)
on_gpus = pytest.mark.parametrize("runner", _ON_GPUS, ids=str)
