import copy
import pickle
import re
import runpy
from pathlib import Path

import pytest
import torch
from support import relative_l1

if torch.cuda.is_available():  # `make test` installs it, but a GPU machine may be offline
    pytest.importorskip("diffusers")

import diffusers
from tiny_diffusers import FAMILIES, SPARSE, cogvideox, flux, hunyuan, tiny, wan

from sparge_rocm.integrations.diffusers import patch, unpatch

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "wan.py")


@pytest.mark.parametrize("second", [1, "1", "blocks.1", "blocks.1.attn1"])
def test_layers_go_by_number_or_path(second):
    model, run = tiny(wan)
    with patch(model, config=SPARSE, dense_layers=[second], report=True) as dense:
        run()
    with patch(model, configs={second: SPARSE}, report=True) as sparse:
        run()
    assert [density < 1 for density in dense.densities.values()] == [True, False]
    assert [density < 1 for density in sparse.densities.values()] == [False, True]


@pytest.mark.parametrize("calls_a_step", [1, 2])
def test_the_first_steps_of_every_run_stay_dense(calls_a_step):
    model, run = tiny(wan)
    timesteps = [t for t in (900, 600, 300) for _ in range(calls_a_step)]
    dense = {t: run(t) for t in timesteps}
    patch(model, config=SPARSE, dense_steps=2)
    for schedule in (timesteps, timesteps[: calls_a_step + 1], timesteps):  # one is interrupted
        assert [torch.equal(run(t), dense[t]) for t in schedule] == [t > 300 for t in schedule]


def test_a_pipelines_two_transformers_share_their_steps():
    pipeline, request = runpy.run_path(EXAMPLE)["tiny"]()
    second = diffusers.WanTransformer3DModel.from_config(pipeline.transformer.config)
    pipeline.register_modules(transformer_2=second)
    pipeline.register_to_config(boundary_ratio=0.6)
    layers = patch(pipeline, config=SPARSE, dense_steps=3, record=True)
    for _ in range(2):
        pipeline(**{**request, "num_frames": 1}, num_inference_steps=4, output_type="latent")
    recorded = {name: len(samples) for name, samples in layers.samples.items()}
    assert recorded == {f"transformer_2.blocks.{n}.attn1": 4 for n in range(3)}


def test_calibrated_configs_name_the_layers_and_leave_the_text_to_each_call():
    model, run = tiny(hunyuan)
    with patch(model, config=SPARSE, record=True) as layers:
        dense = run()
    configs = layers.calibrate(max_l1=0.3)
    assert list(configs) == FAMILIES[hunyuan].layers
    assert all(config.dense_tokens == () for config in configs.values())
    with patch(model, configs=configs, report=True) as layers:
        assert 0 < relative_l1(run(), dense) < 0.3
    assert max(layers.densities.values()) < 1


def test_a_patch_outlives_new_processors_and_works_with_a_cache():
    model, run = tiny(cogvideox)
    layers = patch(model, config=SPARSE, report=True)
    sparse = run()
    model.fuse_qkv_projections()
    torch.testing.assert_close(run(), sparse)
    layers.remove()
    cache = diffusers.PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=2, current_timestep_callback=lambda: 500
    )
    model.enable_cache(cache)
    patch(model, config=SPARSE)
    for _ in range(2):  # the second call skips attention
        torch.testing.assert_close(run(), sparse)


def test_a_copy_has_its_own_patch_and_a_later_hook_does_not_hold_one_on():
    model, run = tiny(cogvideox)
    dense = run()
    patch(model, config=SPARSE)
    sparse, twin = run(), copy.deepcopy(model)
    for block in model.transformer_blocks:
        hooks = diffusers.hooks.HookRegistry.check_if_exists_or_initialize(block.attn1)
        hooks.register_hook(diffusers.hooks.ModelHook(), "later")
    unpatch(model)
    assert torch.equal(run(), dense) and torch.equal(run(model=twin), sparse)
    unpatch(twin)
    assert torch.equal(run(model=twin), dense)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_counts_its_own_steps_and_keeps_its_own_log(clone):
    model, run = tiny(flux)
    dense = run(8)
    layers = patch(model, config=SPARSE, dense_steps=1, reuse_patterns=1, report=True)
    run(9)
    sparse, densities = run(8), layers.densities
    twin, its_layers = clone((model, layers))
    assert torch.equal(run(8, twin), dense) and torch.equal(run(8), sparse)
    assert not torch.equal(run(7, twin), run(7, tiny(flux)[0]))
    assert its_layers._log._calls != layers._log._calls and densities != its_layers.densities
    unpatch(twin)
    assert torch.equal(run(8, twin), dense) and torch.equal(run(8), sparse)
    assert type(twin.transformer_blocks[0].attn) is type(tiny(flux)[0].transformer_blocks[0].attn)


def test_an_adapters_attention_stays_dense_at_any_length(notices):
    class Adapted(torch.nn.Module):
        def forward(self, x):
            sdpa = torch.nn.functional.scaled_dot_product_attention
            return sdpa(x, x, x), sdpa(x, x.flip(-1), x)

    model, x = torch.nn.Sequential(Adapted()), torch.randn(2, 2, 384, 16)
    dense = model(x)
    with patch(model, layers="0", text=None, config=SPARSE):
        assert list(map(torch.equal, model(x), dense)) == [False, True]
    assert "further calls run dense" in notices.text


def test_attention_that_would_not_reach_us_is_an_error():
    model, run = tiny(wan)
    patch(model, config=SPARSE)
    model.blocks[1].attn1.set_processor(lambda attn, states, *_: attn.to_q(states))
    with pytest.raises(NotImplementedError, match=r"blocks\.1\.attn1 .*default processor"):
        run()


def test_mistakes_are_refused_and_leave_the_model_as_it_was():
    model, run = tiny(wan)
    patch(model, config=SPARSE)
    sparse = run()
    for settings, message in (
        ({"dense_layers": [2]}, "'2'.*0 to 1"),
        ({"configs": {"blocks.0.attn2": SPARSE}}, "attn2"),
        ({"dense_steps": 0.2}, "dense_steps=0.2"),
    ):
        with pytest.raises(ValueError, match=message):
            patch(model, **settings)
    assert torch.equal(run(), sparse)
    with pytest.raises(NotImplementedError, match=r"Linear.*redirect_sdpa"):
        patch(model.proj_out)
    with pytest.raises(TypeError, match="model is a str"):
        patch("Wan-AI/Wan2.1-T2V-1.3B-Diffusers")


def test_a_compiled_model_is_one_graph_and_follows_the_patch():
    torch.compiler.reset()
    (model, run), (twin, _) = tiny(flux), tiny(flux)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    dense = run(model=compiled)
    with patch(model, config=SPARSE):
        torch.testing.assert_close(run(model=compiled), run())
    with patch(compiled, config=SPARSE, dense_steps=1):
        steps = [torch.allclose(run(t, compiled), run(t, twin), atol=1e-5) for t in (2, 1)]
    assert steps == [True, False]
    torch.testing.assert_close(run(model=compiled), dense)


def test_compiled_blocks_share_a_graph_for_dense_steps_and_one_for_sparse():
    torch.compiler.reset()
    (model, run), graphs = tiny(wan), []
    patch(model, config=SPARSE, dense_steps=1)
    expected = [run(t) for t in (900, 600)]
    model.compile_repeated_blocks(fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    torch.testing.assert_close([run(t) for t in (900, 600)], expected)
    assert len(graphs) == 2


def test_the_wan_example_runs(tmp_path, capsys):
    output = tmp_path / "wan.gif"
    main, options = runpy.run_path(EXAMPLE)["main"], ["--tiny", "--output"]
    main([*options, str(output), "--steps", "3", "--report"])
    densities = [int(x) for x in re.findall(r"(\d+)% of blocks", capsys.readouterr().out)]
    assert densities[0] == 100 and max(densities[1:]) < 80
    main([*options, str(tmp_path / "both.gif"), "--steps", "2", "--compare"])
    assert re.search(r"PSNR \d", capsys.readouterr().out)  # neither NaN nor the dense video
    assert output.read_bytes().startswith(b"GIF") and (tmp_path / "both.png").exists()
