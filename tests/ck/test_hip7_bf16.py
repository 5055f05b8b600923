"""Under HIP 7's headers, CK makes its bf16 the compiler's own type in place of an integer."""

import pytest
import torch
from support.chip import emulate

from sparge_rocm.cli._check import trials_for
from sparge_rocm.codegen import _catalog, _compiler

INSTANCES = [
    "attention_vsa_bf16_d64_m128_masked_fill",
    "backward_keys_bf16_d64_t64",
    "gather_bf16_d64_r32_fn",
    "varlen_fwd_bf16_d64_fn",
]


@pytest.mark.full
@pytest.mark.parametrize("name", INSTANCES)
def test_the_kernels_are_right_with_that_type_too(name, monkeypatch):
    flags = (*_compiler._FLAGS, "-DCK_TILE_USE_LLVM_BUILTIN_BF16=1")
    monkeypatch.setattr(_compiler, "_FLAGS", flags)
    trial, *_ = trials_for([spec for spec in _catalog.instances() if spec.name == f"sparge_{name}"])
    with emulate() as gpu:
        outcome = trial.run(torch.device("cpu"))
    assert (outcome.fault, gpu.findings) == (None, [])
