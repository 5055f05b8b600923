from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import clustered_qkv, random_qkv, relative_l1

from sparge_rocm import SpargeConfig, attn, calibrate, load_configs, predict
from sparge_rocm.cli import _capture


def save(path, seed=0, tokens=512, **entries):
    q, k, v = (x.float() for x in random_qkv(tokens, heads=(2, 1), seed=seed))
    Path(path).parent.mkdir(exist_ok=True)
    torch.save({"q": 3 * q, "k": k, "v": v, **entries}, path)
    return 3 * q, k, v


def test_files_and_folders_become_layers_with_several_samples(cli):
    layers = {
        "early": [save("monday/early.pt", 0), save("friday/early.pt", 1)],
        "mid.attn": [save("mid.attn/a.pt", 2), save("mid.attn/b.pt", 3)],
        "late": [save("x.pt", 4)],
    }
    paths = ["monday/early.pt", "mid.attn", "friday/early.pt", "late=x.pt"]
    outcome = cli("calibrate", "--max-l1", 0.05, "--qkv", *paths)
    assert outcome.status == 0, outcome.err
    assert load_configs("sparge_configs.json") == {
        name: calibrate(samples, max_l1=0.05) for name, samples in layers.items()
    }
    assert [outcome.field(name).split()[0] for name in layers] == ["2", "2", "1"]


def test_the_summary_gives_the_density_and_error_of_the_saved_config(cli):
    q, k, v = save("layer.pt", causal=True, scale=0.2)
    settings = ["pv_skip=warp", "block_n=64", "attention_sink=False", "dense_tokens=[[-9,null]]"]
    options = ["--rule", "topk", "-o", "out.json", "--set", *settings]
    outcome = cli("calibrate", "--max-l1", 0.1, "--qkv", "layer.pt", *options)
    config = load_configs("out.json")["layer"]
    assert config == SpargeConfig(
        topk=config.topk,
        pv_threshold=config.pv_threshold,
        pv_skip="warp",
        block_n=64,
        attention_sink=False,
        dense_tokens=[(-9, None)],
    )
    masks = {"is_causal": True, "scale": 0.2}
    out = attn(q, k, v, config=config, **masks)
    dense = F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **masks)
    worst = max(relative_l1(out[:, head], dense[:, head]) for head in range(2))
    density, error = outcome.out.splitlines()[1].split()[2:4]
    assert density == f"{predict(q, k, config=config, **masks).density:.1%}"
    assert float(error) == pytest.approx(worst, abs=1e-4) and 0 < worst <= 0.1


def test_regroup_calibrates_fidelity(cli):
    torch.save(clustered_qkv(1500, dim=32, dtype=torch.float32), "a.pt")
    outcome = cli("calibrate", "--max-l1", 0.03, "--qkv", "a.pt", "--set", "regroup=true")
    assert outcome.status == 0, outcome.err
    config = load_configs("sparge_configs.json")["a"]
    assert config.regroup and config.fidelity[0] < 1


def test_a_models_layers_are_named_by_number(cli):
    model = ["--model", _capture.DEFAULT_MODEL, "--layers", 1, 0, "--tokens", 460]
    outcome = cli("calibrate", "--max-l1", 0.1, *model, "--set", "block_m=64", "block_n=64")
    assert outcome.status == 0, outcome.err
    configs = load_configs("sparge_configs.json")
    assert list(configs) == ["0", "1"]
    assert len(configs["1"].cdf) == 9 and min(configs["1"].cdf) < 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--qkv nowhere.pt", "no such file or folder"),
        ("--qkv empty", "holds no .pt"),
        ("--qkv a.pt a=causal.pt", "layer a: its samples disagree on causal"),
        ("--qkv a.pt --layers 1", "--layers applies to --model"),
        ("--qkv a.pt --set cdf=0.9", "one of the fields predictor"),
        ("--qkv a.pt --set block_m=32", "block_m=32 is not one of"),
        ("--qkv a.pt --set quant=int8 --max-l1 1e-5", "layer a: max_l1=1e-05 cannot be met"),
        ("--qkv a.pt --max-l1 -1", "max_l1=-1"),
        ("--qkv a.pt -o nowhere/out.json", "directory that exists"),
        ("", "--qkv --model is required"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(cli, arguments, message):
    save("a.pt", tokens=64)
    save("causal.pt", tokens=64, causal=True)
    Path("empty").mkdir()
    assert message in cli("calibrate", "--max-l1", 0.05, *arguments.split()).error
    assert not Path("sparge_configs.json").exists()
