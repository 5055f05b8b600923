"""Triton's compiler is a second source of gfx942 code, with its own habits."""

import pytest
import triton
from support import assert_attends, assert_selects, random_qkv
from support.compiling import GFX942, SM90, on_target

import sparge_rocm
from sparge_rocm.backends import dispatch
from sparge_rocm.backends.triton.device import Device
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


@pytest.mark.parametrize(
    ("target", "version", "imported"),
    [(GFX942, "3.6.0", False), (SM90, "3.9.0", False), (SM90, "3.6.0", True)],
)
def test_only_hopper_on_triton_3_6_imports_gluon(target, version, imported, inputs, monkeypatch):
    monkeypatch.setattr(triton, "__version__", version)
    rows = [row for rows in dispatch.KERNELS.values() for row in rows if ".sm90." in row.module]
    with on_target(target):
        assert {row.loads_if(inputs[0]) for row in rows} == {imported}


@pytest.mark.parametrize(
    ("version", "allowed"), [("3.6.0", True), ("3.8.0", False), ("3.9.0", False)]
)
def test_buffer_loads_are_off_where_llvm_may_lose_a_descriptor(
    version, allowed, inputs, monkeypatch
):
    """With them, Triton 3.9 reads only the first tile of an fp8_ds_mla cache's list."""
    monkeypatch.setattr(triton, "__version__", version)
    with Device(GFX942).planning(inputs[0].device):
        assert triton.knobs.amd.use_buffer_ops == allowed
    assert triton.knobs.amd.use_buffer_ops
