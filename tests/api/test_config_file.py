import dataclasses
import errno
import json
import math
import os
from pathlib import Path

import numpy as np
import pytest

from sparge_rocm import SpargeConfig, load_configs, save_configs

# Files like these are in users' hands. They must load for ever, so never edit them.
VERSION_1, VERSION_2 = (Path(__file__).parents[1] / "data" / f"configs_v{n}.json" for n in (1, 2))
TEXT = VERSION_1.read_text()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "configs.json"


def test_a_version_1_file_keeps_its_meaning():
    assert load_configs(VERSION_1) == {
        "0": SpargeConfig(
            cdf=[0.9, 0.9975, 1],
            predictor="probe",
            fill=True,
            pv_skip="warp",
            pv_threshold=[6.5, 12, math.inf],
            regroup=False,
        ),
        "blocks.1.attn": SpargeConfig(
            topk=0.25,
            predictor="mean",
            fill=False,
            sim_threshold=[0.1, -1],
            smooth_k=False,
            attention_sink=False,
            keep_diagonal=False,
            dense_tokens=[(0, 77), (-256, None)],
            min_tokens=4096,
            block_m=64,
            block_n=64,
            pipeline="jenga",
            quant="int8_fp8",
            regroup=False,
        ),
    }


def test_a_version_2_file_keeps_its_meaning():
    assert load_configs(VERSION_2) == {
        "0": SpargeConfig(fidelity=[0.4, 1], regroup=True),
        "1": SpargeConfig(),
    }


def test_saving_writes_version_2(path):
    save_configs(load_configs(VERSION_2), path)
    assert path.read_text() == VERSION_2.read_text()


def test_a_version_1_file_survives_being_saved_again(path):
    save_configs(load_configs(VERSION_1), path)
    assert load_configs(path) == load_configs(VERSION_1)


def test_a_new_field_in_a_version_1_file_is_explained(path):
    path.write_text(TEXT.replace('"fill": true', '"fill": true, "regroup": true'))
    with pytest.raises(ValueError, match=r"'regroup', but the file's .version. is 1; make that 2"):
        load_configs(path)


def test_every_field_is_stored_even_at_its_default(path):
    save_configs({"layer": SpargeConfig()}, path)
    stored = json.loads(path.read_text())["layers"]["layer"]
    assert set(stored) == {field.name for field in dataclasses.fields(SpargeConfig)}


@pytest.mark.parametrize(
    "configs",
    [
        {},
        {"z": SpargeConfig(), "a": SpargeConfig(cdf=[1 / 3, 1e-300])},
        {'层 "1"\\\n': SpargeConfig(pv_threshold=math.inf, min_tokens=np.int64(7))},
    ],
)
def test_configs_come_back_equal_and_in_order_from_strict_json(configs, path):
    save_configs(configs, str(path))
    json.loads(path.read_text(), parse_constant=pytest.fail)
    assert list(load_configs(str(path)).items()) == list(configs.items())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_a_windows_editor_loads(encoding, path):
    path.write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert load_configs(path) == load_configs(VERSION_1)


def test_whole_numbers_may_be_written_with_a_point(path):
    path.write_text(json.dumps(json.loads(TEXT, parse_int=float)))
    assert load_configs(path) == load_configs(VERSION_1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3, "novelty": 0', "version 3, which is newer.*upgrade"),
        ('"version": 1', '"version": true', '"version" is true'),
        ('"version": 1', '"version": 0', '"version" is 0'),
        ('"version": 1,', "", '"version" is null'),
        ('"format"', '"kind"', 'lacks "format"'),
        ("rocm configs", "rocm\xa0configs", r'"format" is "sparge_rocm.u00a0configs"; it must be'),
        ('"layers"', '"layer"', "did you mean 'layers'"),
        ('"blocks.1.attn"', '"0"', "'0' appears twice"),
        ('"topk": 0.25,', '"topk": 0.25, "topk": 0.5,', "'topk' appears twice"),
        ('"topk": 0.25', '"top_k": 0.25', "'blocks.1.attn' has the unknown key 'top_k'.*'topk'"),
        ('"block_m": 64,', "", "'blocks.1.attn' lacks block_m"),
        ('"block_m": 64', '"block_m": 32', "'blocks.1.attn', block_m=32 is not one of 64, 128"),
        ('"topk": 0.25', '"topk": "0.25"', "topk='0.25' must be a number"),
        ('"topk": 0.25', '"topk": NaN', "topk=nan must lie between"),
        ('"topk": 0.25', '"topk": 1' + "0" * 400, "'blocks.1.attn'.*too large"),
        ('"topk": null', '"topk": 0.5', "layer '0'.*give only one"),
        ("0.9975", "99.75", r"cdf\[1\]=99.75 must lie between 0 and 1"),
        ('"fill": false', '"fill": "false"', "fill='false' must be True or False"),
        ('"fill": false', '"fill": False', "line 27.*False.*true, false and null"),
        ('"quant": "none"', '"quant": "none",', "not valid JSON at line 2[12].*trailing commas"),
        ('"0": {', '"extra": [1], "0": {', r"layer 'extra' is \[1\]; it must be an object"),
    ],
)
def test_a_bad_edit_is_named(old, new, message, path):
    assert old in TEXT
    path.write_text(TEXT.replace(old, new))
    with pytest.raises(ValueError, match=f"configs.json: .*{message}"):
        load_configs(path)


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "empty"), (b"[]", "lacks"), (b"PK\x03\x04\x80", "not text"), (b"[" * 10**6, "nested")],
    ids=["empty", "array", "binary", "deep"],
)
def test_another_kind_of_file_is_refused(data, message, path):
    path.write_bytes(data)
    with pytest.raises(ValueError, match=message):
        load_configs(path)


def test_no_truncated_file_loads(path):
    for size in range(0, len(TEXT) - 1, 7):
        path.write_text(TEXT[:size])
        with pytest.raises(ValueError, match="Cannot load configs"):
            load_configs(path)


@pytest.mark.parametrize(
    ("configs", "message"),
    [
        (SpargeConfig(), "must be a dict"),
        ({3: SpargeConfig()}, "name 3 must be a str"),
        ({"a": {"topk": 0.5}}, r"configs\['a'\] must be a SpargeConfig"),
    ],
)
def test_what_would_not_come_back_is_not_saved(configs, message, path):
    with pytest.raises(TypeError, match=message):
        save_configs(configs, path)
    assert not path.exists()


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path.write_text(TEXT)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*configs\.json"):
        save_configs({}, path)
    assert path.read_text() == TEXT
    assert list(path.parent.iterdir()) == [path]


def test_saving_keeps_a_link_and_the_files_permissions(path):
    path.write_text(TEXT)
    path.chmod(0o640)
    link = path.with_name("link.json")
    link.symlink_to(path)
    save_configs({}, link)
    assert link.is_symlink() and load_configs(path) == {}
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_wrong_path_is_named(path):
    with pytest.raises(FileNotFoundError, match=r"configs\.json"):
        load_configs(path)
    with pytest.raises(FileNotFoundError, match=r"nowhere/configs\.json"):
        save_configs({}, path.parent / "nowhere" / path.name)
    with pytest.raises(ValueError, match="not a regular file"):
        save_configs({}, path.parent)
