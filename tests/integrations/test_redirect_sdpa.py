import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from support import key_padding, random_qkv
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as early_bound

from sparge_rocm import SpargeConfig, attn, calibrate, load_configs, predict
from sparge_rocm.cli import main
from sparge_rocm.integrations import redirect_sdpa

SPARSE = SpargeConfig(topk=0.3, block_m=64, block_n=64)


def qkv(tokens=400, keys=None, **options):
    return random_qkv(tokens, keys, **{"dim": 16, "dtype": torch.float32, **options})


class Attention(torch.nn.Module):
    def __init__(self, calls=1):
        super().__init__()
        self.calls = calls

    def forward(self, x, mask=None):
        for _ in range(self.calls):
            x = x + F.scaled_dot_product_attention(x, x.flip(-1), x, mask)
        return x


def two_modules():
    return torch.nn.Sequential(Attention(), torch.nn.Sequential(Attention(calls=2)))


def test_the_subpackage_resolves_lazily_and_needs_neither_library():
    code = (
        "import sys, sparge_rocm; assert 'sparge_rocm.integrations' not in sys.modules; "
        "sparge_rocm.integrations.redirect_sdpa; "
        "assert not {'transformers', 'diffusers', 'triton'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_calls_run_as_attn_inside_the_block_only():
    q, k, v = qkv(batch=2, heads=(4, 2))
    masks = {"attn_mask": key_padding(k, (0, 400), (70, 333)), "scale": 0.3, "enable_gqa": True}
    dense = early_bound(q, k, v, **masks)
    with pytest.raises(KeyError), redirect_sdpa(config=SPARSE):
        inside = early_bound(query=q, key=k, value=v, **masks)
        raise KeyError
    assert torch.equal(inside, attn(q, k, v, config=SPARSE, **masks))
    assert not torch.allclose(inside, dense, atol=1e-2)
    assert torch.equal(early_bound(q, k, v, **masks), dense)


def test_other_threads_are_left_alone(notices):
    model, (x, _, _), results = two_modules(), qkv(), []
    with redirect_sdpa(model, config=SPARSE, report=True) as layers:
        thread = threading.Thread(target=lambda: results.append(model(x)))
        thread.start()
        thread.join()
    assert torch.equal(results[0], model(x)) and layers.densities == {}
    assert "saw no scaled_dot_product_attention" in notices.text


def test_the_innermost_block_decides_and_attn_itself_is_not_redirected():
    q, k, v = qkv()
    dense, sparse = early_bound(q, k, v), attn(q, k, v, config=SPARSE)
    with redirect_sdpa(config=SPARSE):
        assert torch.equal(attn(q, k, v), dense)
        with redirect_sdpa():  # too short for the default config
            assert torch.equal(early_bound(q, k, v), dense)
        with redirect_sdpa(topk=0.1, dense_layers=[0]):
            assert torch.equal(early_bound(q, k, v), dense)
        assert torch.equal(early_bound(q, k, v), sparse)


@pytest.mark.parametrize(
    ("leading_q", "leading_k", "mask_shape"),
    [
        ((), (), None),
        ((3,), (3,), (3, 1, 200)),
        ((3,), (1,), (1, 200)),
        ((2, 2), (1, 2), (2, 1, 1, 200)),
        ((1, 1), (2, 3), None),
        ((2, 3), (3,), None),
        ((2, 3, 2), (2, 1, 2), (2, 1, 1, 1, 200)),
    ],
)
def test_any_rank_and_broadcast_runs_sparse(leading_q, leading_k, mask_shape):
    q, k = torch.randn(*leading_q, 200, 8), torch.randn(*leading_k, 200, 8)
    v = torch.randn(*leading_k, 200, 12)
    mask = None if mask_shape is None else torch.rand(mask_shape) < 0.8
    dense = early_bound(q, k, v, mask)
    with redirect_sdpa(topk=1.0):
        torch.testing.assert_close(early_bound(q, k, v, mask), dense)
    with redirect_sdpa(config=SPARSE, report=True) as layers:
        early_bound(q, k, v, mask)
    assert layers.densities["0"] < 0.7


def test_the_output_keeps_sdpas_memory_order():
    q = torch.randn(2, 200, 3, 8).transpose(1, 2)
    with redirect_sdpa(config=SPARSE):
        assert early_bound(q, q, q).transpose(1, 2).is_contiguous()
        assert early_bound(q.contiguous(), q, q).is_contiguous()


def test_a_causal_bias_runs_sparse():
    q, k, v = qkv(200, 400)
    bias = causal_lower_right(200, 400)
    with redirect_sdpa(config=SPARSE):
        out = early_bound(q, k, v, bias)
    assert torch.equal(out, attn(q, k, v, is_causal=True, align="bottom_right", config=SPARSE))


@pytest.mark.parametrize(
    ("tokens", "options", "notice"),
    [
        (300, {"dropout_p": 0.5}, "dropout"),
        (300, {"attn_mask": torch.linspace(0, 3, 300)[None]}, "other than key padding"),
        (300, {"attn_mask": torch.ones(300, 300).triu(-9).bool()}, "other than key padding"),
        (1, {}, "single queries"),
        (600, {}, "cross-attention"),
    ],
)
def test_dense_calls_are_sdpas_own_and_visible(tokens, options, notice, notices):
    q, k, v = qkv(tokens, 300)
    with torch.random.fork_rng(), redirect_sdpa(config=SPARSE, report=True) as layers:
        out = early_bound(q, k, v, **options)
    assert torch.equal(out, early_bound(q, k, v, **options))
    assert layers.densities == {"0": 1.0} and notice in notices.text


def test_nested_tensors_run_dense(notices):
    parts = [torch.randn(n, 2, 8) for n in (5, 9)]
    q = torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)
    with redirect_sdpa(config=SPARSE):
        out = early_bound(q, q, q)
    assert torch.equal(out.values(), early_bound(q, q, q).values())
    assert "nested" in notices.text


def test_wrong_input_still_raises():
    q, k, v = qkv(batch=2)
    with redirect_sdpa(config=SPARSE), pytest.raises(RuntimeError):
        early_bound(torch.cat([q, q]), k, v)


def test_torchs_own_transformer_layers_are_reached():
    layer = torch.nn.TransformerEncoderLayer(32, 2, 32, batch_first=True).eval()
    x = torch.randn(1, 400, 32)
    with redirect_sdpa(layer, config=SPARSE, report=True) as layers:
        layer(x)
    assert layers.densities.keys() == {"self_attn"} and layers.densities["self_attn"] < 0.5
    with redirect_sdpa(topk=1.0):
        out = layer(x)
    torch.testing.assert_close(out, layer(x))


def test_layers_get_their_own_configs_and_densities():
    model, (x, _, _) = two_modules(), qkv()
    configs = {"1": SPARSE, "1.0:1": SpargeConfig(topk=0.8, block_m=64, block_n=64)}
    with redirect_sdpa(model, configs=configs, dense_layers=["0"], report=True) as layers:
        out = model(x)
    expected, densities = Attention()(x), {"0": 1.0}
    for name, config in zip(("1.0", "1.0:1"), configs.values(), strict=True):
        densities[name] = predict(expected, expected.flip(-1), config=config).density
        expected = expected + attn(expected, expected.flip(-1), expected, config=config)
    assert torch.equal(out, expected) and layers.densities == densities
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_names_that_reach_nothing_are_not_ignored(notices):
    model, (x, _, _) = two_modules(), qkv(64)
    with pytest.raises(ValueError, match=r"1\.7"), redirect_sdpa(model, dense_layers=["1.7"]):
        pass
    with redirect_sdpa(dense_layers=[2, 3]):
        model(x)
    assert "no attention ran in ['3']" in notices.text


def test_recorded_samples_are_exact_and_calibrate_every_way(tmp_path):
    model, inputs = two_modules(), [qkv(seed=seed)[0] for seed in range(3)]
    with redirect_sdpa(model, config=SPARSE, dense_layers=["0"], record=[0, 2]) as layers:
        outs = [model(x) for x in inputs]
    assert torch.equal(outs[1], model(inputs[1]))
    assert [q.tolist() for q, _, _ in layers.samples["1.0"]] == [
        model[0](x).tolist() for x in inputs[::2]
    ]
    configs = layers.calibrate(max_l1=0.1)
    assert configs == {
        name: calibrate(layers.samples[name], max_l1=0.1, config=SPARSE)
        for name in ("1.0", "1.0:1")
    }
    layers.save_samples(tmp_path / "qkv")
    folders, output = map(str, (tmp_path / "qkv").iterdir()), str(tmp_path / "configs.json")
    options = ["--rule", "topk", "-o", output, "--set", "block_m=64", "block_n=64"]
    assert main(["calibrate", "--max-l1", "0.1", "--qkv", *folders, *options]) == 0
    assert load_configs(output) == configs
    with pytest.raises(ValueError, match="not empty"):
        layers.save_samples(tmp_path / "qkv")


def test_samples_with_different_padding_each_meet_the_budget(tmp_path):
    model, (x, _, _) = Attention(), qkv()
    masks = [key_padding(x, (0, stop)) for stop in (400, 290)]
    with redirect_sdpa(model, config=SPARSE, record=True) as layers:
        for mask in masks:
            model(x, mask)
    config = layers.calibrate(max_l1=0.1)["Attention"]
    assert config.topk[0] < 1
    for mask in masks:
        out, dense = (attn(x, x.flip(-1), x, mask, config=c) for c in (config, None))
        assert (out - dense).abs().sum() <= 0.1 * dense.abs().sum()
    layers.save_samples(tmp_path)
    assert torch.equal(torch.load(tmp_path / "Attention/1.pt")["v"], x[:, :, :290])


@pytest.mark.parametrize("dense_layers", [[], ["0"]])
def test_a_compiled_model_follows_the_block(dense_layers):
    torch.compiler.reset()
    model, (x, _, _) = two_modules(), qkv()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    dense = compiled(x)
    with redirect_sdpa(model, config=SPARSE, dense_layers=dense_layers):
        out, expected = compiled(x), model(x)
    torch.testing.assert_close(out, expected)
    assert torch.equal(compiled(x), dense) and not torch.allclose(out, dense, atol=1e-2)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"topk": 0.5, "cdf": 0.9}, ValueError, "two selection rules"),
        ({"config": {"topk": 0.5}}, TypeError, "config must be a SpargeConfig"),
        ({"configs": SPARSE}, TypeError, "as config="),
        ({"configs": {"0": 0.5}}, TypeError, r"configs\['0'\]"),
        ({"dense_layers": "blocks.0"}, TypeError, "must be a list"),
        ({"dense_layers": [1.5]}, TypeError, "1.5"),
        ({"backend": "cuda"}, ValueError, "backend='cuda'"),
        ({"record": 3}, TypeError, "record=3"),
        ({"model": SPARSE}, TypeError, "by keyword"),
        ({"top_k": 0.5}, TypeError, "top_k"),
    ],
)
def test_bad_settings_are_named(settings, error, message):
    with pytest.raises(error, match=message), redirect_sdpa(**settings):
        pass


def test_asking_for_what_was_not_kept_names_the_setting():
    with redirect_sdpa() as layers:
        pass
    with pytest.raises(ValueError, match="report=True"):
        _ = layers.densities
    with pytest.raises(ValueError, match="record=True"):
        layers.calibrate(max_l1=0.1)
