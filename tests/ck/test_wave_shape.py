"""The choice between the two sizes of MFMA."""

import pytest
import torch
from support import assert_attends, random_qkv

from sparge_rocm import attn
from sparge_rocm.backends.ck import wave_shape
from sparge_rocm.codegen import _cache
from sparge_rocm.emulator import emulate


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


@pytest.mark.parametrize(("with_16", "expected"), [(0.9, True), (0.99, False), (1.1, False)])
def test_a_clear_winner_on_the_device_is_timed_once_and_kept(monkeypatch, with_16, expected):
    """The clock is a stand-in. Each shape really runs the timed problem, once."""
    timed, kept, find_or_make = [], {}, _cache.find_or_make

    def milliseconds(run, repeats):
        run()
        timed.append(run.func.__self__.attention_specs[0].mfma16)
        return with_16 if timed[-1] else 1.0

    def find_choices_in_memory(key, make):
        if not key.endswith(".mfma"):
            return find_or_make(key, make)
        return kept[key] if key in kept else kept.setdefault(key, make())

    monkeypatch.setattr(wave_shape, "device_milliseconds", milliseconds)
    monkeypatch.setattr(wave_shape, "_gpu_name", lambda memory: "AMD Instinct MI300X")
    monkeypatch.setattr(wave_shape, "_TIMED_SHAPE", (1, 1, 256))
    monkeypatch.setattr(wave_shape, "_ROUNDS", 1)
    monkeypatch.setattr(_cache, "find_or_make", find_choices_in_memory)
    assert [runs_mfma16(), runs_mfma16()] == [expected] * 2
    assert timed == [False, True]
