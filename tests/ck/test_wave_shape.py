"""The choice between the two sizes of MFMA."""

import pytest
import torch
from support import assert_attends, random_qkv
from support.chip import emulate

from sparge_rocm import attn
from sparge_rocm.backends.ck import wave_shape


def runs_mfma16():
    q, k, v = random_qkv(40, 140, dim=128, dtype=torch.bfloat16)
    with emulate() as gpu:
        result = attn(q, k, v, topk=0.5, backend="ck", return_lse=True)
    assert_attends(result, q, k, v, topk=0.5)
    return gpu.launches[-1].kernel.endswith("mfma16")


@pytest.mark.parametrize(("size", "expected"), [("", False), ("32", False), ("16", True)])
def test_the_environment_chooses(monkeypatch, size, expected):
    monkeypatch.setenv(wave_shape.VARIABLE, size)
    assert runs_mfma16() == expected


def test_another_size_is_refused(monkeypatch):
    monkeypatch.setenv(wave_shape.VARIABLE, "64")
    with pytest.raises(ValueError, match="SPARGE_ROCM_MFMA='64' must be 16, 32 or unset"):
        runs_mfma16()
