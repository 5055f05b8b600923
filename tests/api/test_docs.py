import re
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import assert_attends, random_qkv
from support.plans import planning_afresh

import sparge_rocm
from sparge_rocm.backends import dispatch

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
NEW_KERNEL = ROOT / "docs" / "internals" / "adding-a-kernel.md"
PAGES = [README, *sorted(ROOT.glob("docs/**/*.md"))]


def page_id(page):
    return page.relative_to(ROOT).as_posix()


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def run_examples(page):
    names = {}
    for example in examples(page):
        exec(example, names)
    return names


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    """The file and the anchor of every relative link."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page).lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [x for x in PAGES if examples(x) and x != NEW_KERNEL], ids=page_id)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = [x for name, x in run_examples(page).items() if name in ("q", "out")]
    assert results and all(x.isfinite().all() for x in results)


def test_a_new_kernel_is_one_module_and_one_row(monkeypatch):
    kernel = SimpleNamespace(**run_examples(NEW_KERNEL))
    kernel.plan = mock.Mock(wraps=kernel.plan)
    monkeypatch.setitem(sys.modules, "sparge_rocm.backends.torch.one_key", kernel)
    rows = (dispatch.Row("torch.one_key"), *dispatch.KERNELS["block_fwd"])
    monkeypatch.setitem(dispatch.KERNELS, "block_fwd", rows)
    with planning_afresh():
        for keys in (1, 2):
            q, k, v = random_qkv(3, keys, heads=(4, 2), dtype=torch.float32)
            assert_attends(sparge_rocm.attn(q, k, v, topk=1, return_lse=True), q, k, v, topk=1)
    assert kernel.plan.call_count == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_readme_example_runs_sparse(device, monkeypatch):
    calls = []
    with monkeypatch.context() as patch:
        patch.setattr(sparge_rocm, "attn", lambda *qkv, **options: calls.append((qkv, options)))
        if device == "cpu":
            patch.setattr(torch.cuda, "is_available", lambda: False)
        run_examples(README)
    [((q, k, v), options)] = calls

    assert q.device.type == device
    assert q.dtype in (torch.float16, torch.bfloat16)  # a GPU would run fp32 dense
    sparse_backends = ("torch",) if device == "cpu" else ("ck", "triton")
    assert sparge_rocm.backend_for(q, k, v, **options) in sparse_backends
    assert sparge_rocm.predict(q, k, **options).density < 0.5


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in links(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors(target), f"{target}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_no_two_headings_share_an_anchor(page):
    assert sorted(anchors(page)) == sorted(set(anchors(page)))


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in links(README)}
    assert [page_id(page) for page in PAGES[1:] if page.resolve() not in linked] == []
