import fractions
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from support import random_qkv, real_qkv, relative_l1

from sparge_rocm import reference
from sparge_rocm.cli import _block_map, _capture, _qkv


def number(text):
    return float(re.match(r"[\d.]+", text)[0])


def test_it_reports_the_density_and_error_that_the_reference_gives(cli):
    q, k, v = real_qkv(1024)
    torch.save({"q": q, "k": k, "v": v, "causal": True}, "layer.pt")
    outcome = cli("demo", "--qkv", "layer.pt", "--tokens", 900, "--topk", 0.3)
    assert outcome.status == 0

    q, k, v = (x[:, :, :900].double() for x in (q, k, v))
    density = reference.predict(q, k, is_causal=True, topk=0.3).density
    out, _ = reference.attn(q, k, v, is_causal=True, topk=0.3)
    dense = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    assert number(outcome.field("density")) == pytest.approx(100 * density, abs=0.06)
    assert number(outcome.field("error")) == pytest.approx(relative_l1(out, dense), rel=0.05)
    assert number(outcome.field("speed-up")) > 0
    assert Path("block_map.png").read_bytes().startswith(b"\x89PNG")


def test_it_runs_a_model_and_emulates_a_slice(cli):
    outcome = cli("demo", "--layer", 1, "--tokens", 260, "--emulate", "--save", "saved.pt")
    assert outcome.status == 0, outcome.out
    assert "q [1, 9, 260, 64], k [1, 3, 260, 64], causal" in outcome.field("shapes")
    assert "sparge_attention_vsa_fp16_d64_m128_masked" in outcome.out
    assert outcome.field("findings") == "none"
    assert _qkv.load(Path("saved.pt"))["k"].shape == (1, 3, 260, 64)


def test_captured_tensors_give_the_models_own_attention_output():
    saved = _capture.capture(_capture.DEFAULT_MODEL, layer=2, tokens=40)
    ours = F.scaled_dot_product_attention(
        *(saved[name] for name in "qkv"), is_causal=saved["causal"], enable_gqa=True
    )
    model = transformers.AutoModel.from_pretrained(_capture.DEFAULT_MODEL, dtype=torch.float32)
    theirs = []
    model.layers[2].self_attn.o_proj.register_forward_pre_hook(lambda _, x: theirs.extend(x))
    tokenizer = transformers.AutoTokenizer.from_pretrained(_capture.DEFAULT_MODEL)
    with torch.no_grad():
        model(_capture._tokenize(tokenizer, 40))
    torch.testing.assert_close(ours.transpose(1, 2).flatten(2), theirs[0])


def test_the_terminal_map_tells_masked_from_skipped_from_kept(capsys):
    visible = torch.ones(1, 2, 4, 4, dtype=torch.bool).tril()
    kept = visible.clone()
    kept[:, :, 2:, 1] = False
    kept[:, 0, 2:, 2] = False
    assert _block_map.as_text(kept, visible).splitlines()[1:] == ["  ██", "  █·▒█"]


def test_tuples_and_safetensors_load(tmp_path):
    q, k, v = (x.contiguous() for x in random_qkv(8))
    torch.save((q, k, v), tmp_path / "a.pt")
    tensors = {"q": q, "k": k, "v": v, "causal": torch.tensor(True)}
    safetensors.torch.save_file(tensors, tmp_path / "a.safetensors")
    for name, causal in (("a.pt", False), ("a.safetensors", True)):
        saved = _qkv.load(tmp_path / name)
        assert torch.equal(saved["v"], v)
        assert (saved["causal"], saved["scale"]) == (causal, None)


X = torch.ones(1, 2, 8, 64)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "not a file"),
        (b"", "damaged"),
        (b"plain text", "damaged"),
        ({"q": X, "k": X, "v": X, "note": fractions.Fraction(1, 2)}, "more than tensors"),
        (X, "holds a Tensor"),
        ({"q": X, "k": X, "value": X}, "no tensor 'v' among ['q', 'k', 'value']"),
        ((X[0], X, X), "[B, H, S, D]"),
        ((X, X.int(), X), "floating-point"),
        ((X, X, X / 0), "infinity"),
        ((X, X[..., :32], X), "32"),
        ({"q": X, "k": X, "v": X, "causal": "no"}, "single value"),
    ],
)
def test_a_bad_file_ends_in_one_line(cli, contents, cause):
    if isinstance(contents, bytes):
        Path("bad.pt").write_bytes(contents)
    elif contents is not None:
        torch.save(contents, "bad.pt")
    assert cause in cli("demo", "--qkv", "bad.pt").error


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--layer 30", "layers 0 to 29"),
        ("--tokens 9000", "1 to 8192"),
        ("--model .", "Cannot load . as a folder"),
        ("--topk 40", "topk=40"),
        ("--picture absent/map.png", "no directory absent"),
        ("--qkv x.pt --layer 3", "one layer"),
        ("--qkv x.pt --tokens 9", "more than the 8"),
    ],
)
def test_a_bad_argument_ends_in_one_line(cli, arguments, cause):
    torch.save((X, X, X), "x.pt")
    assert cause in cli("demo", *arguments.split()).error
