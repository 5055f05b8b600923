"""One way to run the same test on every back end and device."""

import contextlib
import functools
from dataclasses import dataclass

import pytest
import torch

import sparge_rocm
from support.assertions import assert_attends, assert_selects
from support.chip import emulate
from support.gradients import assert_differentiates
from support.inputs import random_qkv
from support.plans import without_hopper_kernels


@dataclass(frozen=True)
class Runner:
    backend: str
    place: str  # "cpu", "emulator", "gpu", or "portable": a GPU without the Hopper kernels

    def __str__(self):
        return f"{self.backend}-{self.place}"

    @property
    def device(self):
        return "cuda" if self.place in ("gpu", "portable") else "cpu"

    @property
    def on_hopper(self):
        is_nvidia = self.place == "gpu" and not torch.version.hip
        return is_nvidia and torch.cuda.get_device_capability() == (9, 0)

    @property
    def warp_rows(self):
        """Rows that vote together under pv_skip="warp", at 128 x 128 blocks."""
        return 32 if self.backend != "triton" else 64 if self.on_hopper else 128

    @contextlib.contextmanager
    def active(self):
        if self.place == "emulator":
            with emulate() as gpu:
                yield
            assert gpu.findings == []
        elif self.place == "portable":
            with without_hopper_kernels():
                yield
        else:
            yield

    def qkv(self, *lengths, **options):
        return random_qkv(*lengths, device=self.device, **options)

    def attn(self, *arguments, **options):
        with self.active():
            return sparge_rocm.attn(*arguments, backend=self.backend, return_lse=True, **options)

    def differentiates(self, q, k, v, counts, **options):
        """Compare `attn` and its gradients with dense attention in which cells count so often."""
        function = functools.partial(
            sparge_rocm.attn, backend=self.backend, return_lse=True, **options
        )
        with self.active():
            return assert_differentiates(function, q, k, v, counts, scale=options.get("scale"))

    def predict(self, *arguments, **options):
        with self.active():
            return sparge_rocm.predict(*arguments, backend=self.backend, **options)

    def check(self, q, k, v, **options):
        """Run `attn`, and compare it with the reference over the blocks that it chose."""
        result = self.attn(q, k, v, **options)
        if "pattern" not in options:
            pattern = self.predict(q, k, **options)
            assert_selects(pattern, q, k, **options)
            options = {**options, "chosen": pattern}
        assert_attends(result, q, k, v, warp_rows=self.warp_rows, **options)
        return result


def _on_gpu(backend, place="gpu"):
    needs_amd = pytest.mark.skipif(
        backend == "ck" and not torch.version.hip, reason="needs an AMD GPU"
    )
    return pytest.param(Runner(backend, place), marks=[pytest.mark.gpu, needs_amd])


GPU_RUNNERS = [_on_gpu("triton"), _on_gpu("triton", "portable"), _on_gpu("ck")]
RUNNERS = [
    Runner("torch", "cpu"),
    Runner("triton", "emulator"),
    Runner("ck", "emulator"),
    *GPU_RUNNERS,
]
