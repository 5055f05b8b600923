"""Whatever stays dense runs on the attention back end that the user chose."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

if torch.cuda.is_available():  # `make test` installs it, but a GPU machine may be offline
    pytest.importorskip("diffusers")

import diffusers
from diffusers.models import attention_dispatch as dispatch
from tiny_diffusers import IMAGE, SPARSE, TEXT, cogvideox, flux, tiny, wan

from sparge_rocm.integrations import redirect_sdpa
from sparge_rocm.integrations.diffusers import patch

AITER = dispatch.AttentionBackendName.AITER_FA2_HUB


@pytest.fixture
def aiter(monkeypatch):
    """The keys of each call to a stand-in for aiter's kernel, which calls no SDPA."""
    keys = []

    def flash_attn_func(q, k, v, **_):
        keys.append(k.shape[1])
        weights = torch.einsum("bqhd,bkhd->bhqk", q, k).div(q.shape[3] ** 0.5).softmax(3)
        return torch.einsum("bhqk,bkhd->bqhd", weights, v)

    monkeypatch.setattr(dispatch._HUB_KERNELS_REGISTRY[AITER], "kernel_fn", flash_attn_func)
    monkeypatch.setattr(dispatch, "_check_attention_backend_requirements", lambda _: None)
    return keys


@pytest.mark.parametrize("chosen", ["before", "after", "in a block"])
def test_dense_steps_layers_and_cross_attention_run_on_aiter(aiter, chosen):
    model, run = tiny(wan)
    with patch(model, config=SPARSE, dense_layers=[0]):
        expected = run(600)
    if chosen == "before":
        model.set_attention_backend(AITER)
    patch(model, config=SPARSE, dense_steps=1, dense_layers=[0])
    if chosen == "after":
        model.set_attention_backend(AITER)
    with dispatch.attention_backend(AITER) if chosen == "in a block" else contextlib.nullcontext():
        run(900)
        torch.testing.assert_close(run(600), expected)
    assert aiter == [IMAGE, TEXT, IMAGE, TEXT, IMAGE, TEXT, TEXT]


@pytest.mark.parametrize("settings", [{}, {"backend": "torch"}, {"record": True, "topk": 0.5}])
def test_short_and_recorded_calls_run_on_aiter(aiter, settings):
    model, run = tiny(flux)
    model.set_attention_backend(AITER)
    dense = run()
    with patch(model, **settings):
        assert torch.equal(run(), dense)
    assert aiter == [TEXT + IMAGE] * 4


def test_a_call_that_we_cannot_serve_runs_on_the_chosen_back_end(notices):
    model, run = tiny(flux)
    model.set_attention_backend("_native_math")
    bias = {"joint_attention_kwargs": {"attention_mask": torch.randn(2, 1, 1, TEXT + IMAGE)}}
    dense = run(**bias)
    with patch(model, config=SPARSE):
        assert torch.equal(run(**bias), dense) and "other than key padding" in notices.text
        model.set_attention_backend("native")
        assert not torch.equal(run(**bias), dense)


def test_ring_attention_is_left_to_the_chosen_back_end(aiter, notices):
    model, run = tiny(wan)
    model.set_attention_backend(AITER)
    ring = diffusers.ContextParallelConfig(ring_degree=2)
    for block in model.blocks:
        block.attn1.processor._parallel_config = diffusers.ParallelConfig(ring)
    with patch(model, config=SPARSE, report=True) as layers:
        run()
    assert aiter == [IMAGE, TEXT] * 2 and set(layers.densities.values()) == {1.0}
    assert "ulysses_degree" in notices.text


def test_other_models_and_the_registry_are_left_alone(aiter, monkeypatch):
    monkeypatch.setattr("sparge_rocm.integrations._diffusion.run._runs", set())
    (model, _), (other, run) = tiny(wan), tiny(wan)
    other.set_attention_backend(AITER)
    dense = run()
    with patch(model, config=SPARSE):
        assert torch.equal(run(), dense) and len(aiter) == 8
    assert dispatch._AttentionBackendRegistry._backends[AITER] is dispatch._aiter_flash_attention


@pytest.mark.parametrize("family", [flux, cogvideox])
def test_an_enclosing_redirect_leaves_a_patchs_dense_layers_dense(family):
    model, run = tiny(family)
    dense = run()
    with patch(model, dense_layers=[0, 1]), redirect_sdpa(config=SPARSE):
        assert torch.equal(run(), dense)


def test_the_environment_chooses_for_a_model_unpickled_in_a_new_process(tmp_path):
    model, run = tiny(wan)
    with patch(model, config=SPARSE, dense_layers=[0]):
        with dispatch.attention_backend("_native_math"):
            expected = run()
        assert not torch.equal(run(), expected)
        torch.save((model, expected), tmp_path / "model.pt")
    code = (
        "import sys, torch, tiny_diffusers as t; torch.set_grad_enabled(False); "
        "model, expected = torch.load(sys.argv[1], weights_only=False); "
        "assert torch.equal(t.tiny(t.wan)[1](model=model), expected)"
    )
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    environment = {**os.environ, "DIFFUSERS_ATTN_BACKEND": "_native_math", "PYTHONPATH": paths}
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.pt"], check=True, env=environment)
