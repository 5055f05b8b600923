"""The package as users get it: an sdist, built into a wheel, and run away from the checkout."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile
from email import message_from_bytes
from pathlib import Path

from sparge_rocm.codegen import _catalog, _storage
from sparge_rocm.codegen._build import build

ROOT = Path(__file__).parents[2]

USE = """
import sys, torch, sparge_rocm, sparge_rocm._C
from sparge_rocm.emulator._timing import _replay
from sparge_rocm.cli import main
assert sparge_rocm._C.__file__.startswith(sys.argv[1]), sparge_rocm._C.__file__
assert _replay.__file__.startswith(sys.argv[1]), _replay.__file__
q = torch.randn(1, 2, 300, 64)
dense = torch.nn.functional.scaled_dot_product_attention(q, q, q)
torch.testing.assert_close(sparge_rocm.attn(q, q, q, topk=1.0), dense)
sys.exit(main(["codegen", "build", "family=keybits", "--output", "out"]))
"""


def run(command, directory, **environment):
    environment = {name: str(value) for name, value in {**os.environ, **environment}.items()}
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build_distribution(kind, source, **environment):
    code = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    run([sys.executable, "-c", code], source, **environment)
    (archive,) = (source / "dist").iterdir()
    return archive


def test_a_wheel_with_prebuilt_kernels_runs_read_only_and_without_a_compiler(
    tmp_path, obeying_permissions
):
    ignored = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "dist")
    checkout = shutil.copytree(ROOT, tmp_path / "checkout", symlinks=True, ignore=ignored)
    with tarfile.open(build_distribution("sdist", checkout)) as sdist:
        sdist.extractall(tmp_path / "sdist", filter="data")
    (source,) = (tmp_path / "sdist").iterdir()
    options = {"SPARGE_ROCM_PREBUILD": "family=keybits", "CXXFLAGS": "-O0", "CFLAGS": "-O0"}
    site = tmp_path / "site"
    with zipfile.ZipFile(build_distribution("wheel", source, **options)) as wheel:
        wheel.extractall(site)

    (info,) = site.glob("*.dist-info")
    assert set(site.iterdir()) == {site / "sparge_rocm", info}
    assert (site / "sparge_rocm/py.typed").exists()
    headers = {path.relative_to(ROOT) for path in ROOT.glob("hip_csrc/**/*.hpp")}
    assert [path for path in headers if not (site / "sparge_rocm" / path).exists()] == []
    required = message_from_bytes((info / "METADATA").read_bytes()).get_all("Requires-Dist")
    assert [line for line in required if "torch" in line or "triton" in line] == ["torch"]

    directories = [site, *(path for path in site.rglob("*") if path.is_dir())]
    for directory in directories:
        directory.chmod(0o555)
    unwritable = {_storage.CACHE_VARIABLE: site / "cache", _storage.TOOLCHAIN_VARIABLE: site / "cc"}
    command = [*obeying_permissions, sys.executable, "-c", USE, site]
    assert "0 compiled, 1 up to date" in run(command, tmp_path, PYTHONPATH=site, **unwritable)
    (spec,) = _catalog.select(["family=keybits"])
    assert (tmp_path / "out" / f"{spec.name}.hsaco").read_bytes() == build(spec)


def test_an_isolated_prebuild_is_given_all_that_codegen_imports():
    sources = "".join(path.read_text() for path in ROOT.glob("codegen/*.py"))
    modules = set(re.findall(r"^ *(?:from|import) (\w+)", sources, re.MULTILINE))
    requires = re.search(r"PREBUILD_REQUIRES = .*", (ROOT / "setup.py").read_text())[0]
    assert [name for name in modules - sys.stdlib_module_names if name not in requires] == []


def bootstrap(directory, monkeypatch):
    """What the Makefile's set-up would have pip install, for a project with these requirements."""
    monkeypatch.chdir(directory)  # away from the checkout's own egg-info
    venv.create(directory, symlinks=True)
    (directory / "bin/pip").touch()
    (site,) = directory.glob("lib/*/site-packages")
    requirements = {
        "sparge_rocm": ["torch", "numpy>=2", 'ruff; extra == "dev"'],
        "torch": ["sympy", "triton==9.9"],
        "triton": [],
    }
    for name, lines in requirements.items():
        (site / f"{name}-1.dist-info").mkdir()
        text = f"Name: {name}\n" + "".join(f"Requires-Dist: {line}\n" for line in lines)
        (site / f"{name}-1.dist-info/METADATA").write_text(text)
    spec = importlib.util.spec_from_file_location("bootstrap", ROOT / ".ci/bootstrap.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    installed = []
    monkeypatch.setattr(module.Environment, "pip", lambda _, *words: installed.extend(words))
    module.main(str(directory), "dev")
    return [word for word in installed if not word.startswith("--")]


def test_make_keeps_the_torch_and_triton_of_the_active_environment(tmp_path, monkeypatch):
    assert bootstrap(tmp_path, monkeypatch) == [".", "numpy>=2", "ruff"]
    # pip hides what a .pth file lists from its isolated builds, which need the standard library.
    (inherited,) = tmp_path.glob("lib/*/site-packages/inherited.pth")
    assert str(Path(os.__file__).resolve().parent) not in inherited.read_text().splitlines()


def test_make_installs_the_pinned_torch_and_triton_where_there_are_none(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    installed = bootstrap(tmp_path, monkeypatch)
    assert installed == ["torch==2.13.0", "sympy", "triton==3.6.0", ".", "numpy>=2", "ruff"]
