"""Fetching, from a channel and an index that the tests make."""

import asyncio
import functools
import hashlib
import http.server
import io
import os
import sys
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from sparge_rocm.codegen import _fetch, _pins, _storage, _toolchain
from sparge_rocm.codegen._errors import ToolchainError
from sparge_rocm.codegen._pins import Component, CondaPackage, Wheel


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def fetch(package):
    return _toolchain.ensure(Component("part", "a part", (package,)))


@pytest.fixture(autouse=True)
def toolchain(tmp_path, monkeypatch):
    monkeypatch.setenv(_storage.TOOLCHAIN_VARIABLE, str(tmp_path / "toolchain"))
    return tmp_path / "toolchain"


@pytest.fixture
def downloads():
    return []


@pytest.fixture
def package(tmp_path, monkeypatch, downloads):
    """A conda package, served on the loopback interface."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            downloads.append(self.path)

    archive = tmp_path / "channel/noarch/part-1.0-0.tar.bz2"
    archive.parent.mkdir(parents=True)
    with tarfile.open(archive, "w:bz2") as files:
        for name in ("bin/tool", "share/manual"):
            member = tarfile.TarInfo(name)
            member.size, member.mode = 4, 0o755
            files.addfile(member, io.BytesIO(b"text"))
    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/channel"
        monkeypatch.setenv(_fetch.CHANNEL_VARIABLE, url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield CondaPackage(f"noarch/{archive.name}", sha256(archive), ("bin/*",))
        server.shutdown()


@pytest.fixture
def wheel(tmp_path, monkeypatch):
    archive = tmp_path / "part-1.0-py3-none-any.whl"
    with zipfile.ZipFile(archive, "w") as files:
        files.writestr("part/include/a.h", "text")
        files.writestr("part/big.so", "text")
        files.writestr(
            "part-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: part\nVersion: 1.0"
        )
        files.writestr("part-1.0.dist-info/WHEEL", "Wheel-Version: 1.0")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    return Wheel("part==1.0", sha256(archive), ("part/include/*",))


def files_in(directory):
    return [str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()]


def test_simultaneous_first_uses_download_once(package, downloads, toolchain):
    with ThreadPoolExecutor(8) as pool:
        (directory,) = set(pool.map(fetch, [package] * 8))
    assert list(toolchain.iterdir()) == [directory]
    assert files_in(directory) == ["bin/tool"]
    assert os.access(directory / "bin/tool", os.X_OK)
    assert len(downloads) == 1


def test_it_fetches_inside_an_event_loop_as_in_a_notebook(package):
    async def cell():
        return fetch(package)

    assert files_in(asyncio.run(cell())) == ["bin/tool"]


def test_a_wheel_is_unpacked_whatever_version_pip_is_held_to(wheel, tmp_path, monkeypatch):
    (tmp_path / "constraints.txt").write_text("part==2.0\n")
    monkeypatch.setenv("PIP_CONSTRAINT", str(tmp_path / "constraints.txt"))
    assert files_in(fetch(wheel)) == ["part/include/a.h"]


@pytest.mark.parametrize("kind", ["package", "wheel"])
def test_a_wrong_hash_leaves_nothing_behind(request, toolchain, kind):
    with pytest.raises(ToolchainError, match="not the pinned 0000"):
        fetch(request.getfixturevalue(kind)._replace(sha256="0" * 64))
    assert not list(toolchain.iterdir())


@pytest.mark.parametrize(("kind", "name"), [("package", "noarch/x.conda"), ("wheel", "part==9")])
def test_a_failed_download_says_in_one_line_what_to_do(request, kind, name):
    with pytest.raises(ToolchainError, match=rf"{name}.*install ROCm.*SPARGE_ROCM_CXX") as caught:
        fetch(request.getfixturevalue(kind)._replace(name=name))
    assert "\n" not in str(caught.value)


def test_a_missing_downloader_is_named(package, monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(ToolchainError, match="pip install py-rattler"):
        fetch(package)


def test_an_unwritable_directory_names_the_variable(package, toolchain):
    toolchain.write_text("a file")
    with pytest.raises(ToolchainError, match=_storage.TOOLCHAIN_VARIABLE):
        fetch(package)


def test_a_damaged_toolchain_says_what_to_delete():
    directory = _toolchain.location(_pins.LLVM)
    directory.mkdir(parents=True)
    with pytest.raises(ToolchainError, match=f"Delete {directory}"):
        _toolchain.llvm_tool("clang++")


@pytest.mark.parametrize("spell", [lambda path: path.as_uri(), str], ids=["url", "path"])
def test_a_mirror_may_be_a_directory(package, tmp_path, monkeypatch, downloads, spell):
    mirror = (tmp_path / "channel").rename(tmp_path / "a mirror")
    monkeypatch.setenv(_fetch.CHANNEL_VARIABLE, spell(mirror))
    assert files_in(fetch(package)) == ["bin/tool"]
    assert downloads == []


def test_if_cks_wheel_is_gone_the_error_says_which_commit_to_supply(wheel):
    with pytest.raises(ToolchainError, match=f"amd-aiter.*{_pins.CK_COMMIT}.*SPARGE_ROCM_CK_DIR"):
        _toolchain.ensure(_pins.CK)


def test_fetched_headers_that_have_changed_are_refused(monkeypatch):
    monkeypatch.delenv(_toolchain.CK_VARIABLE, raising=False)
    directory = _toolchain.location(_pins.CK)
    directory.mkdir(parents=True)
    with pytest.raises(ToolchainError, match=f"have changed.*Delete {directory}"):
        _toolchain.ck_root()
