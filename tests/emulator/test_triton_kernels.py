"""Triton's compiler is a second source of gfx942 code, with its own habits."""

import pytest
from support import assert_attends, assert_selects, random_qkv

import sparge_rocm
from sparge_rocm.emulator import emulate
from sparge_rocm.emulator._device import Controls, emulate_with


@pytest.fixture(scope="module")
def inputs():
    return random_qkv(200, 384, heads=(2, 1))


def test_the_triton_back_end_runs_clean(inputs):
    with emulate("gfx942") as gpu:
        pattern = sparge_rocm.predict(*inputs[:2], topk=0.4, backend="triton")
        result = sparge_rocm.attn(*inputs, topk=0.4, backend="triton", return_lse=True)
    assert gpu.findings == []
    assert any(name.startswith("v_mfma") for name in gpu.launches[-1].instructions)
    assert_selects(pattern, *inputs[:2], topk=0.4)
    assert_attends(result, *inputs, chosen=pattern, topk=0.4)


def test_its_barriers_are_needed(inputs):
    controls = Controls(edit=lambda old: "s_nop 0" if old.mnemonic == "s_barrier" else old.text)
    with emulate_with(controls) as gpu:
        sparge_rocm.attn(*inputs, topk=0.4, backend="triton")
    assert "LDS race" in {finding.kind for finding in gpu.findings}
