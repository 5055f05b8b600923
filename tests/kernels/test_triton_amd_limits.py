"""The Triton kernels within the limits of LDS and of HIP's grids."""

import pytest
import torch
from support import random_qkv
from support.compiling import GFX942, compiled_kernels
from support.plans import planning_afresh

import sparge_rocm
from sparge_rocm.backends.triton import device


def test_the_widest_probe_leaves_half_of_lds():
    q = torch.zeros(1, 1, 1000, 256, dtype=torch.bfloat16)
    kernels = compiled_kernels(GFX942, q, q, q, topk=0.3, only="probe_keys")
    assert kernels["probe_keys"].metadata.shared <= 32 * 1024


@pytest.mark.full
def test_a_gather_beyond_hips_grid_is_folded(monkeypatch):
    q, k, v = (x[0].transpose(0, 1) for x in random_qkv(15, 40, heads=(2, 1)))
    indices = torch.randint(40, (15, 1, 8), generator=torch.Generator().manual_seed(0)).int()

    def run():
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        with planning_afresh(), sparge_rocm.emulator.emulate("gfx942") as gpu:
            out = sparge_rocm.index_attn(*leaves, indices, backend="triton")
            d_q = torch.autograd.grad(out, leaves, out)[0]
        assert gpu.findings == []
        return out, d_q, [x.grid[:2] for x in gpu.launches if x.kernel.startswith("gather")]

    *whole, _ = run()
    monkeypatch.setattr(device, "MAX_HIP_THREADS", 4 * 256)
    *folded, grids = run()
    assert grids == [(3, 5), (3, 5)]
    assert all(map(torch.equal, whole, folded))


def test_only_what_hip_cannot_launch_is_folded_or_refused():
    gpu = device.Device(GFX942)
    assert gpu.grid(2**24 - 1, 4, folds=False) == (2**24 - 1, 1)
    assert gpu.grid(524288 * 32, 4, folds=True) == (2**23, 2)
    with pytest.raises(NotImplementedError, match="needs 16777216 workgroups"):
        gpu.grid(2**24, 4, folds=False)
