"""Dense steps and reuse, in `patch` and in `redirect_sdpa`."""

import contextlib
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

if torch.cuda.is_available():  # `make test` installs it, but a GPU machine may be offline
    pytest.importorskip("diffusers")

import diffusers
import tiny_diffusers as models
from tiny_diffusers import SPARSE, TEXT, tiny

from sparge_rocm import attn, predict
from sparge_rocm._ops import block
from sparge_rocm.integrations import redirect_sdpa
from sparge_rocm.integrations.diffusers import patch, reset

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "wan.py")
REGROUPED = replace(SPARSE, topk=0.3, fill=True, regroup=True)


class Attention(torch.nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x.flip(-1), x)


class Denoiser(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attn = Attention()

    def forward(self, x, timestep, context=None):
        return self.attn(x)


def patched(model, **settings):
    return patch(model, layers="attn", text=None, **settings)


either = pytest.mark.parametrize("sparse", [patched, redirect_sdpa])


def latents(seed=0, tokens=384):
    return torch.randn(1, 2, tokens, 16, generator=torch.Generator().manual_seed(seed))


def steps(model, timesteps, prompt=0, tokens=384):
    """A D for each call that ran dense, and an s for each other."""
    x, context = latents(tokens=tokens), torch.full((1, 4), float(prompt))
    dense = torch.ops.aten.scaled_dot_product_attention(x, x.flip(-1), x)
    return "".join("sD"[torch.equal(model(x, t, context), dense)] for t in timesteps)


@contextlib.contextmanager
def watching(transformer):
    """The same letters for a patched pipeline's calls."""
    letters = []
    schedule = transformer._sparge_rocm_patch.schedule
    with transformer.register_forward_hook(lambda *_: letters.append("sD"[schedule.dense])):
        yield letters


@either
@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"dense_steps": 2}, "DDssssssss"),
        ({"dense_steps": 0.3, "num_steps": 10}, "DDDsssssss"),
        ({"dense_steps": 0.11, "dense_last_steps": 1, "num_steps": 10}, "DDsssssssD"),
        ({"dense_last_steps": 0.2, "num_steps": 10}, "ssssssssDD"),
        ({"dense_steps": 1.0, "num_steps": 10}, "DDDDDDDDDD"),
    ],
)
def test_first_and_last_steps_go_by_count_or_fraction(sparse, schedule, expected):
    model, timesteps = Denoiser(), range(10, 0, -1)
    with sparse(model, config=SPARSE, **schedule):
        assert steps(model, timesteps) == expected
        assert steps(model, [t for t in timesteps for _ in "ab"])[1::2] == expected


@either
def test_a_request_that_starts_below_the_last_timestep_is_noticed(sparse):
    model = Denoiser()
    with sparse(model, config=SPARSE, dense_steps=1, num_steps=3) as layers:
        assert steps(model, [99, 98]) == "Ds"
        assert steps(model, [90, 89], prompt=1) == "Ds"
        assert steps(model, [80, 79], prompt=1, tokens=448) == "Ds"
        layers.reset()
        assert steps(model, [70, 69, 68, 60, 59], prompt=1, tokens=448) == "DssDs"


def test_a_prompt_for_every_step_does_not_keep_a_request_dense():
    model = Denoiser()
    with patched(model, config=SPARSE, dense_steps=1):
        assert "".join(steps(model, [9 - n], prompt=n) for n in range(5)) == "DDsss"


def test_batched_guidance_may_end_within_a_request():
    model, x, prompts = Denoiser(), latents(), torch.randn(2, 3, 4)
    with patched(model, config=SPARSE, dense_steps=1):
        outs = [model(x, 9, prompts), model(x, 8, prompts), model(x, 7, prompts[1:])]
    assert not torch.equal(outs[0], outs[1]) and torch.equal(outs[1], outs[2])


@pytest.mark.parametrize("family", [models.mochi, models.z_image, models.minimax])
def test_timesteps_may_rise(family):
    model, run = tiny(family)
    dense = {t: run(t) for t in (0.1, 0.4, 0.7)}
    patch(model, config=SPARSE, dense_steps=2)
    for _ in range(2):
        assert [torch.equal(run(t), dense[t]) for t in dense] == [True, True, False]
    reset(model)
    assert torch.equal(run(0.7), dense[0.7])


def test_a_pipeline_tells_its_requests_and_their_lengths():
    pipeline, request = runpy.run_path(EXAMPLE)["tiny"]()
    request |= {"height": 64, "width": 64, "output_type": "latent"}
    patch(pipeline, dense_steps=0.25, dense_last_steps=1)

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pipeline(**request, callback_on_step_end=interrupt)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    names = ("tokenizer", "text_encoder", "vae", "transformer")
    shared = {name: getattr(pipeline, name) for name in names}
    editing = diffusers.WanVideoToVideoPipeline(**shared, scheduler=scheduler)
    start = {"latents": torch.randn(1, 16, 2, 8, 8), "strength": 0.5}
    del request["num_frames"]
    with watching(pipeline.transformer) as letters:
        editing(**request, **start, num_inference_steps=8)
        editing(**request, **{**start, "strength": 0.03}, num_inference_steps=100)
        pipeline(**request, num_frames=5, num_inference_steps=8)
    assert "".join(letters[::2]) == "DssD" + "DsD" + "DDsssssD" and letters[::2] == letters[1::2]


def test_steps_whose_timesteps_round_to_the_same_are_counted():
    class Pipeline:
        def __init__(self):
            self.transformer = Denoiser()
            self.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=500.0)

        def __call__(self):
            self.scheduler.set_timesteps(sigmas=[1.0, 0.9, 0.8, 0.7])
            for t in self.scheduler.timesteps:
                letters.append(steps(self.transformer, [t.bfloat16()]))
                self.scheduler.step(latents(), t, latents())

    pipeline, letters = Pipeline(), []
    with patched(pipeline, config=SPARSE, dense_steps=1, dense_last_steps=1):
        pipeline()
    assert "".join(letters) == "DssD"


@either
@pytest.mark.parametrize("config", [SPARSE, REGROUPED])
def test_each_guidance_branch_reuses_its_own_pattern(sparse, config):
    model, outs = Denoiser(), {}
    with sparse(model, config=config, reuse_patterns=1):
        for step in range(4):
            for branch in range(2):
                outs[step, branch] = model(latents(2 * step + branch), 9 - step)
    for (step, branch), out in outs.items():
        x, source = latents(2 * step + branch), latents(2 * (step - step % 2) + branch)
        pattern = predict(source, source.flip(-1), config=config)
        assert torch.equal(out, attn(x, x.flip(-1), x, pattern=pattern, fill=config.fill))
        assert torch.allclose(out, attn(x, x.flip(-1), x, config=config)) == (step % 2 == 0)


def test_a_branch_is_known_by_its_prompt_when_the_other_stops():
    model, (x, y), prompts = Denoiser(), map(latents, range(2)), torch.randn(2, 1, 4)
    with patched(model, config=SPARSE, reuse_patterns=1):
        model(x, 9, prompts[0])
        out = model(y, 9, prompts[1])
        assert torch.equal(model(y, 8, prompts[1]), out)


@pytest.mark.parametrize(
    ("reuse", "regroups", "predicts"),
    [({"reuse_orders": 2}, 2, 6), ({"reuse_orders": 3, "reuse_patterns": 1}, 2, 3)],
)
def test_orders_can_outlast_patterns(monkeypatch, reuse, regroups, predicts):
    ran, model = [], Denoiser()
    for name in ("_find_orders", "predict"):
        op = getattr(block, name)
        monkeypatch.setattr(block, name, lambda x, op=op, name=name: ran.append(name) or op(x))
    with patched(model, config=REGROUPED, **reuse):
        outs = [model(latents(), 9 - step) for step in range(6)]
    assert (ran.count("_find_orders"), ran.count("predict")) == (regroups, predicts)
    x = latents()
    torch.testing.assert_close(outs, [attn(x, x.flip(-1), x, config=REGROUPED)] * 6)


def test_nothing_is_reused_by_default_or_across_requests_and_shapes():
    model = Denoiser()

    def is_fresh(x, timestep):
        return torch.equal(model(x, timestep), attn(x, x.flip(-1), x, config=SPARSE))

    with patched(model, config=SPARSE, dense_last_steps=1, num_steps=9):
        assert is_fresh(latents(0), 9) and is_fresh(latents(1), 8)
    with patched(model, config=SPARSE, reuse_patterns=9) as layers:
        assert is_fresh(latents(0), 9) and not is_fresh(latents(1), 8)
        assert is_fresh(latents(2), 9) and is_fresh(torch.cat([latents(3)] * 2), 8)
        layers.reset()
        assert is_fresh(latents(4), 7)


@pytest.mark.parametrize("family", [models.mochi, models.hunyuan15, models.flux])
def test_reuse_keeps_batched_branches_and_text_apart(family):
    model, run = tiny(family)
    same_length = {"encoder_attention_mask": torch.ones(2, TEXT)} if family is models.mochi else {}
    with patch(model, config=REGROUPED, report=True) as fresh:
        expected = run(9, **same_length)
    with patch(model, config=REGROUPED, reuse_patterns=2, report=True) as reusing:
        torch.testing.assert_close(run(9, **same_length), expected)
        assert reusing.densities == fresh.densities
        assert run(8, **same_length).isfinite().all()
        assert reusing.densities == fresh.densities


@either
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_with_the_pattern_that_it_reused(sparse, reentrant):
    def gradients(wrap):
        model, xs = Denoiser(), [latents(seed).requires_grad_() for seed in range(5)]
        with torch.enable_grad():
            with sparse(model, config=SPARSE, dense_steps=1, reuse_patterns=1):
                loss = sum(wrap(model, x, 9 - step).square().sum() for step, x in enumerate(xs))
            loss.backward()
        return [x.grad for x in xs]

    expected = gradients(lambda model, *inputs: model(*inputs))
    torch.testing.assert_close(
        gradients(lambda *x: checkpoint(*x, use_reentrant=reentrant)), expected
    )


@either
@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({"dense_steps": 0.2}, "dense_steps=0.2 needs .*num_steps="),
        ({"dense_last_steps": 2}, "dense_last_steps=2 needs .*num_steps="),
        ({"dense_steps": 2.5, "num_steps": 9}, "dense_steps=2.5 must"),
        ({"dense_steps": True}, "dense_steps=True must"),
        ({"dense_steps": -1}, "dense_steps=-1 must"),
        ({"num_steps": 0}, "num_steps=0 must"),
        ({"reuse_patterns": 0.5}, "reuse_patterns=0.5 must"),
        ({"timestep": "sigma"}, "timestep='sigma'.*x, timestep, context"),
    ],
)
def test_a_wrong_schedule_is_refused(sparse, schedule, message):
    with pytest.raises(ValueError, match=message), sparse(Denoiser(), **schedule):
        pass


def test_a_schedule_needs_a_timestep():
    class Renamed(Denoiser):
        def forward(self, x, noise_level, context=None):
            return self.attn(x)

    model = Renamed()
    for given, message in ((None, "model is None"), (model, "noise_level.*timestep=")):
        with pytest.raises(ValueError, match=message), redirect_sdpa(given, dense_steps=1):
            pass
    with redirect_sdpa(model, config=SPARSE, dense_steps=1, timestep="noise_level"):
        assert steps(model, [2, 1]) == "Ds"
