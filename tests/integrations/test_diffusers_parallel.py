"""diffusers' context parallelism against one device. `check_` functions run on every rank."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from support.ranks import Ranks

if torch.cuda.is_available():  # `make test` installs it, but a GPU machine may be offline
    pytest.importorskip("diffusers")

import diffusers
import tiny_diffusers as models
from tiny_diffusers import SPARSE, tiny

from sparge_rocm.integrations.diffusers import patch

PER_HEAD = replace(SPARSE, topk=(0.1, 0.6, 0.3, 0.2), fill=True)
REGROUPED = replace(PER_HEAD, topk=None, cdf=(0.2, 0.3, 0.9, 0.5), regroup=True)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    ranks = Ranks(2, tmp_path_factory.mktemp("ranks"))
    yield ranks
    ranks.stop()


def parallel(model, **options):
    config = diffusers.ContextParallelConfig(ulysses_degree=2, **options)
    with mock.patch("torch.accelerator.device_count", return_value=1):  # diffusers divides by it
        model.enable_parallelism(config=config)


@torch.no_grad()
def check_equals_one_device(name, settings, uneven=False):
    model, run = tiny(getattr(models, name), heads=4)
    changes = {}
    if uneven:
        text = {"encoder_hidden_states": torch.randn(2, 67, 8)}
        changes = {**text, "encoder_hidden_states_mask": models.real_text(torch.randn, 67)}
    dense = run(7, **changes)
    with patch(model, **settings, report=True) as alone:
        expected = [run(t, **changes) for t in (9, 8, 7)]
    assert not torch.allclose(expected[-1], dense, atol=1e-5)
    layers = patch(model, **settings, report=True)
    parallel(model, ulysses_anything=uneven)
    torch.testing.assert_close([run(t, **changes) for t in (9, 8, 7)], expected)
    assert layers.densities == pytest.approx(alone.densities)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("wan", {"config": PER_HEAD, "dense_steps": 1}),
        ("flux", {"config": PER_HEAD, "dense_layers": [0]}),
        ("flux2", {"config": REGROUPED, "reuse_patterns": 1}),
        ("qwen", {"config": REGROUPED}),
        ("minimax", {"config": PER_HEAD}),
    ],
)
def test_ulysses_gives_the_result_of_one_device(ranks, name, settings):
    ranks.run(check_equals_one_device, name, settings)


def test_ranks_may_hold_different_numbers_of_text_tokens(ranks):
    ranks.run(check_equals_one_device, "qwen", {"config": PER_HEAD}, True)


def check_gradients():
    model, run = tiny(models.flux)
    patch(model, config=SPARSE)
    weight = model.x_embedder.weight
    (expected,) = torch.autograd.grad(run().square().sum(), weight)
    parallel(model)
    (mine,) = torch.autograd.grad(run().square().sum(), weight)
    torch.distributed.all_reduce(mine)
    torch.testing.assert_close(mine, expected, rtol=1e-4, atol=1e-4)


def test_gradients_are_those_of_one_device(ranks):
    ranks.run(check_gradients)


@torch.no_grad()
def check_spans_are_refused():
    model, run = tiny(models.flux)
    patch(model, config=SPARSE, text=[(0, 70)])
    parallel(model)
    with pytest.raises(NotImplementedError, match='text="first"'):
        run()


def test_text_at_fixed_places_is_refused(ranks):
    ranks.run(check_spans_are_refused)
