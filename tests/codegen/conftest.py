import os

import pytest
from toy_kernel import HEADERS

from sparge_rocm.codegen import _compiler, _sources, _storage, _toolchain


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    """An empty kernel cache beside the usual, pinned toolchain."""
    monkeypatch.delenv(_toolchain.COMPILER_VARIABLE, raising=False)
    monkeypatch.delenv(_toolchain.CK_VARIABLE, raising=False)
    monkeypatch.setenv(_storage.TOOLCHAIN_VARIABLE, str(_storage.toolchain_dir()))
    monkeypatch.setenv(_storage.CACHE_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


@pytest.fixture
def hip_csrc(tmp_path, monkeypatch, cold_cache):
    """The toy kernel's headers, in place of the real ones."""
    root = tmp_path / "hip_csrc"
    for name, text in HEADERS.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    monkeypatch.setattr(_sources, "HIP_CSRC", root)
    return root


@pytest.fixture
def own_compiler(tmp_path, cold_cache):
    """Make a user's compiler: a script that runs some shell code and then the pinned clang."""

    def make(before=":", name="own-clang++"):
        script = tmp_path / name
        clang = _compiler.driver()[0]
        prelude = f'[ "$1" = --version ] || {{ {before}; }}'
        script.write_text(f'#!/bin/sh\n{prelude}\nexec "{clang}" "$@"\n')
        script.chmod(0o755)
        return script

    return make


@pytest.fixture
def obeying_permissions():
    """A prefix for commands. Root ignores file modes unless it gives up the right to."""
    return ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
