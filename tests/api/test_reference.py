"""The oracle stands apart from the product, so a fault in the product's parser shows."""

import ast
import re
from pathlib import Path

import pytest
import torch
from support import assert_attends, random_qkv

import sparge_rocm
from sparge_rocm import reference
from sparge_rocm._core import checks
from sparge_rocm._validate import attn, settings

ARGUMENTS = {"window": (100, 30), "scale": 0.2, "topk": 1.0}


def ignore_the_window(monkeypatch):
    monkeypatch.setattr(attn, "window_sides", lambda *_: (-1, -1))


def double_the_scale(monkeypatch):
    monkeypatch.setattr(checks, "split_scale", lambda scale, _: (2 * scale, 1))
    monkeypatch.setattr(settings, "_recall", settings._read)


@pytest.mark.parametrize("plant", [ignore_the_window, double_the_scale])
def test_the_main_check_fails_on_a_fault_in_the_parser(plant, monkeypatch):
    q, k, v = random_qkv(300)

    def check():
        result = sparge_rocm.attn(q, k, v, return_lse=True, **ARGUMENTS)
        assert_attends(result, q, k, v, **ARGUMENTS)

    check()
    plant(monkeypatch)
    with pytest.raises(AssertionError):
        check()


@pytest.mark.parametrize("scale", [None, -0.3, 0])
@pytest.mark.parametrize(
    ("masks", "seen"),
    [
        ({"is_causal": True}, lambda ones: ones.tril()),
        ({"is_causal": True, "align": "bottom_right"}, lambda ones: ones.tril(60)),
        ({"window": (5, 9), "align": "bottom_right"}, lambda ones: ones.tril(69).triu(55)),
        ({"window": (-1, 9), "is_causal": True}, lambda ones: ones.tril()),
        ({"window": (7, None)}, lambda ones: ones.triu(-7)),
    ],
)
def test_it_equals_the_textbook_formula(masks, seen, scale):
    q, k, v = random_qkv(140, 200, heads=(2, 2), dtype=torch.float64)
    scores = q @ k.mT * (1 / 8 if scale is None else scale)
    scores = scores.where(seen(torch.ones(140, 200, dtype=torch.bool)), -torch.inf)
    expected = scores.softmax(-1) @ v, scores.logsumexp(-1)
    torch.testing.assert_close(reference.attn(q, k, v, scale=scale, **masks), expected)


def test_it_imports_only_the_public_types_and_the_validator():
    imported = {
        alias.name
        for path in Path(reference.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and re.match(r"sparge_rocm(?!\.reference)", node.module)
        for alias in node.names
    }
    assert imported == {"BlockPattern", "SpargeConfig", "parse"}
