"""The commands lose no file, and misread none."""

import csv
import errno
import os
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from support import random_qkv

import sparge_rocm
from sparge_rocm import SpargeConfig, load_configs
from sparge_rocm.cli import _qkv, _timing
from sparge_rocm.cli._bench import _contest
from sparge_rocm.codegen import _build, _cache, _storage

Q, K, V = (x.contiguous() for x in random_qkv(600, heads=(2, 2), dim=16, dtype=torch.float32))
TENSORS = {"q": 3 * Q, "k": K, "v": V}
CALIBRATE = "calibrate --max-l1 0.2 --qkv"
BENCH = "bench --rounds 1 --topk 0.5 --qkv a.pt"


@pytest.fixture
def run(cli, monkeypatch):
    monkeypatch.setattr(_timing, "_TURN_MS", 0)
    torch.save(TENSORS, "a.pt")
    return lambda line, *more: cli(*line.split(), *more)


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["a.pt", "sub/../a.pt", "soft.png", "hard.png", "here/a.pt"])
@pytest.mark.parametrize(
    "command",
    [
        f"{CALIBRATE} a.pt -o",
        f"{CALIBRATE} . -o",
        "demo --qkv a.pt --save",
        "demo --qkv a.pt --picture",
        f"{BENCH} --out",
    ],
)
def test_an_input_is_never_overwritten(run, command, name):
    Path("sub").mkdir()
    Path("here").symlink_to(".")
    Path("soft.png").symlink_to("a.pt")
    os.link("a.pt", "hard.png")
    before = files()
    assert "is the same file as the input a.pt" in run(command, name).error
    assert files() == before


@pytest.mark.parametrize(
    "command",
    [
        "demo --qkv a.pt --save block_map.png",
        "demo --qkv a.pt --save map.png --picture map",
        "demo --qkv a.pt --save dangling --picture map.png",
        "calibrate --max-l1 0.2 --model . -o config.json",
    ],
)
def test_neither_is_another_output_or_a_models_file(run, command):
    Path("dangling").symlink_to("map.png")
    Path("config.json").write_text("{}")
    assert "is the same file as" in run(command).error


WRITERS = {
    f"{CALIBRATE} a.pt -o old": "old",
    "demo --qkv a.pt --picture new.svg --save old": "old",
    "demo --qkv a.pt --save new.pt --picture old.svg": "old.svg",
    f"{BENCH} --out old": "old",
    "codegen emit keybits -o .": "sparge_keybits.hip",
    "codegen build keybits -o .": "sparge_keybits.hsaco",
    "doctor --check keybits --emulate --report old": "old",
}


@pytest.mark.parametrize("command", WRITERS)
def test_a_full_disk_is_a_failure_that_names_the_file_and_changes_none(run, command, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(_build, "build_all", lambda *_: [b"code"])
    output = Path(WRITERS[command])
    output.symlink_to("/dev/full")
    before = files()
    assert output.name in run(command).error
    assert files() == before and output.is_char_device()

    output.unlink()
    output.write_text("from an earlier run")
    before = files()
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in run(command).error
    assert files() == before


def test_a_build_that_the_cache_could_not_store_is_a_failure(run, monkeypatch, tmp_path):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def build_all(specs, arch, _):
        return [_cache.find_or_make(_build.cache_key(x, arch), lambda: b"code") for x in specs]

    monkeypatch.setattr(_cache, "PREBUILT_DIR", tmp_path / "none")
    monkeypatch.setattr(_cache, "kernel_dir", lambda: tmp_path / "cache")
    monkeypatch.setattr(_build, "build_all", build_all)
    with monkeypatch.context() as patch:
        patch.setattr(_storage, "write_atomically", full)
        assert "1 of 1 instances were compiled but could" in run("codegen build keybits").error
    assert run("codegen build keybits").status == 0


def test_a_failed_demo_keeps_the_earlier_tensors(run):
    torch.save((Q, K[..., :8], V), "bad.pt")
    before = files()
    assert run("demo --qkv bad.pt --save a.pt").status == 1
    assert files() == before


@pytest.mark.parametrize("name", ["b.pt", "b.safetensors"])
def test_saved_tensors_load_again_and_a_device_takes_the_picture(run, name):
    assert (
        run(f"demo --qkv a.pt --causal --tokens 200 --save {name} --picture /dev/null").status == 0
    )
    saved = _qkv.load(Path(name))
    assert torch.equal(saved["v"], V[:, :, :200]) and saved["causal"] and saved["scale"] is None


@pytest.mark.parametrize(
    ("entries", "settings", "named"),
    [
        ({"is_causal": True, "scaling": 0.5}, (True, 0.5), ""),
        ({"is_causal": torch.tensor(True), "causal": 1, "scale": None}, (True, None), ""),
        ({"softmax_scale": 0.5, "layer": 3, 7: "note"}, (False, 0.5), "'layer', 7"),
        ({"mask": torch.ones(600).long(), "window": (-1, -1)}, (False, None), "'mask', 'window'"),
        ({"scaling": "linear", "scale": 0.5}, (False, 0.5), "'scaling'"),
    ],
)
def test_every_key_is_honoured_or_named(entries, settings, named, tmp_path, capsys):
    torch.save(TENSORS | entries, tmp_path / "b.pt")
    saved = _qkv.load(tmp_path / "b.pt")
    assert (saved["causal"], saved["scale"]) == settings
    assert re.findall("ignoring (.*) in ", capsys.readouterr().err) == ([named] if named else [])


def test_so_is_the_metadata_of_safetensors(tmp_path, capsys):
    metadata = {"format": "pt", "is_causal": "True", "scale": "0.5", "model": "wan"}
    safetensors.torch.save_file(TENSORS, tmp_path / "b.safetensors", metadata)
    saved = _qkv.load(tmp_path / "b.safetensors")
    assert (saved["causal"], saved["scale"]) == (True, 0.5)
    assert "ignoring 'model' in" in capsys.readouterr().err


@pytest.mark.parametrize("command", [f"{CALIBRATE} a.pt", "demo --qkv a.pt", BENCH])
@pytest.mark.parametrize(
    ("key", "value"),
    [("attn_mask", Q > 0), ("attn_bias", Q), ("window", (128, 0)), ("layout", "bshd")],
)
def test_a_key_that_would_change_the_attention_is_refused(run, command, key, value):
    torch.save(TENSORS | {key: value}, "a.pt")
    before = files()
    assert f"a.pt has {key!r}, which this command cannot apply" in run(command).error
    assert files() == before


def test_two_spellings_must_agree(run):
    torch.save(TENSORS | {"causal": False, "is_causal": True}, "b.pt")
    assert "causal=False but is_causal=True" in run(f"{CALIBRATE} b.pt").error


def test_what_is_skipped_in_a_folder_is_named(run):
    Path("deeper").mkdir()
    for name in (".b.pt", "c.bin"):
        torch.save(TENSORS, name)
    outcome = run(f"{CALIBRATE} layer=.")
    assert outcome.status == 0 and "skipping .b.pt, c.bin, deeper/ in" in outcome.err


def test_settings_are_read_as_python_or_json_writes_them(run):
    spans = "dense_tokens=[(-256, None), [0, null]]"
    words = "min_tokens=None fill=FALSE smooth_k=false quant='none' pv_skip=None predictor=mean"
    assert run(f"{CALIBRATE} a.pt --set {words} sim_threshold=(-1e-1,.5)", spans).status == 0
    found = load_configs("sparge_configs.json")["a"]
    assert found == SpargeConfig(
        cdf=found.cdf,
        fill=False,
        smooth_k=False,
        predictor="mean",
        sim_threshold=[-0.1, 0.5],
        dense_tokens=[(-256, None), (0, None)],
    )


def row_errors(**options):
    dense = (3 * Q.double() @ K.double().mT / 4).softmax(3) @ V.double()
    out = sparge_rocm.attn(**TENSORS, **options)
    return ((out - dense).abs().sum(3) / dense.abs().sum(3))[0].numpy()


def test_calibrate_bounds_and_reports_the_rows(run):
    outcome = run(f"{CALIBRATE} a.pt --max-row-l1 0.3 --row-quantile 0.9 --set block_n=64")
    errors = row_errors(config=load_configs("sparge_configs.json")["a"])
    expected = np.quantile(errors, [0.5, 0.9, 0.99, 1], axis=1, method="higher").max(1)
    assert re.search("row median +row 90% +row 99% +worst row", outcome.out)
    assert [*map(float, outcome.field("a").split()[-4:])] == pytest.approx(expected, abs=1e-3)
    assert 0.1 < expected[1] <= 0.3


def test_demo_reports_the_rows(run):
    found = re.findall(r"\d\.\d+", run("demo --qkv a.pt --topk 0.4").field("rows"))
    expected = np.quantile(row_errors(topk=0.4), [0.5, 0.99, 1], method="higher")
    assert [*map(float, found)] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("fault", [0.0, torch.nan])
def test_bench_keeps_the_rows_around_a_wrong_one(run, fault, monkeypatch):
    def attend(*tensors, config, right=sparge_rocm.attn, **options):
        return right(*tensors, config=config, **options) * (fault if config.topk == 0.5 else 1)

    monkeypatch.setattr(sparge_rocm, "attn", attend)
    outcome = run("bench --rounds 1 --no-flex --qkv a.pt --topk 0.25 0.5 1")
    assert outcome.status == 1 and "topk=0.5" in outcome.error
    rows = csv.DictReader(Path("bench.csv").read_text().splitlines())
    assert [(row["topk"], float(row["ms"]) > 0) for row in rows] == [
        (topk, True) for topk in ("", "0.25", "1")
    ]


def test_a_contest_goes_on_without_an_entrant_whose_last_result_is_nan():
    error = _contest.worst_error([Q, Q * torch.nan], [Q, Q])
    entrants = [_contest.Entrant("bad", pytest.fail, 1, error), _contest.Entrant("good", int, 1, 0)]
    referee, contest = _contest.Referee(), _contest.Contest("a case", "host", 1.0, entrants)
    results = _contest.hold("suite", contest, torch.device("cpu"), 1, referee)
    assert [x.method for x in results] == ["good"] and referee.wrong == ["bad on a case, host"]
