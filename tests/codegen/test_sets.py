"""A named set holds every instance that the calls of its name would wait for."""

import itertools

import pytest
import torch
from support.varlen import Batch

from sparge_rocm import backend_for
from sparge_rocm.backends.ck import self_check
from sparge_rocm.codegen import _catalog
from sparge_rocm.emulator import emulate


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_default_calls_need_nothing_else(monkeypatch, name, dtype):
    trials = set()  # each runs exactly its call's instances
    monkeypatch.setattr(self_check, "fault", lambda trial, _: trials.add(trial))
    sizes = [(64, 64), (128, 128), (192, 128)]
    with emulate():
        for (dim, dim_v), tokens, causal in itertools.product(sizes, (300, 8192), (False, True)):
            q = torch.empty(1, 8, tokens, dim, dtype=dtype)
            padding = torch.ones(1, 1, 1, tokens, dtype=torch.bool)
            for options in ({}, {"topk": 0.2}, {"attn_mask": padding}):
                found = backend_for(
                    q, q, q[..., :dim_v], is_causal=causal, return_lse=True, **options
                )
                assert found == "ck"
        for (dim, dim_v), fp8, softcap in itertools.product(sizes, (False, True), (0.0, 30.0)):
            batch = Batch([(200, 300)], dim=dim, dim_v=dim_v, dtype=dtype)
            batch = batch.to_fp8(torch.float8_e4m3fnuz, 1.0, 1.0) if fp8 else batch
            assert backend_for(**batch.paged(), is_causal=True, topk=0.2, softcap=softcap) == "ck"
    needed = {spec for trial in trials for spec in trial.specs()}
    assert len(needed) > 40
    assert needed - set(_catalog.select([f"default-{name}"])) == set()


def test_a_set_keeps_the_other_families_and_takes_further_filters():
    chosen = _catalog.select(["default-bf16"])
    for family in ("lut_fwd", "backward", "gather"):
        assert set(_catalog.select([f"family={family}", "dtype=bf16"])) <= set(chosen)
    assert len(_catalog.select(["default-bf16", "head_dim=128"])) < len(chosen) / 2
    assert len(chosen) < len(_catalog.instances()) / 4
