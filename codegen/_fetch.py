"""Download pinned packages, check them and unpack them."""

import asyncio
import hashlib
import os
import subprocess
import sys
import tempfile
import urllib.request
import zipfile
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

from tqdm import tqdm

from ._errors import ToolchainError
from ._pins import Component, CondaPackage, Wheel

CHANNEL_VARIABLE = "SPARGE_ROCM_CONDA_CHANNEL"

_PARALLEL_DOWNLOADS = 4
_TIMEOUT_SECONDS = 1800
# Only headers are taken from wheels, so every Python asks for the same file and one hash serves.
_WHEEL_TAGS = ("--python-version=3.11", "--platform=manylinux_2_28_x86_64", "--only-binary=:all:")


def unpack(component: Component, destination: Path) -> None:
    """Fill `destination`. Scratch files go beside it."""

    def fetch(package: CondaPackage | Wheel) -> None:
        with tempfile.TemporaryDirectory(dir=destination.parent) as directory:
            scratch = Path(directory)
            if isinstance(package, Wheel):
                _unpack_wheel(package, scratch, destination)
            else:
                _unpack_conda_package(package, scratch, destination)

    packages, title = component.packages, f"Fetching {component.description}"
    # Threads also keep the downloads' event loops apart from one that the caller may be running.
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        for _ in tqdm(pool.map(fetch, packages), title, len(packages), unit="package", leave=False):
            pass


def _unpack_wheel(wheel: Wheel, scratch: Path, destination: Path) -> None:
    archive = _download_wheel(wheel, scratch)
    _check_hash(wheel, archive)
    with zipfile.ZipFile(archive) as files:
        files.extractall(destination, [name for name in files.namelist() if _keeps(wheel, name)])


def _download_wheel(wheel: Wheel, directory: Path) -> Path:
    """pip knows the user's index, proxy and certificates."""
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-input", *_WHEEL_TAGS]
    result = subprocess.run(
        [*command, "--dest", directory, wheel.name],
        # A constraint on the installed Triton says nothing about a wheel that is only unpacked.
        env={**os.environ, "PIP_CONSTRAINT": os.devnull, "PIP_REQUIRE_VIRTUALENV": "0"},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if result.returncode:
        reason = (result.stderr.strip().splitlines() or ["no message"])[-1]
        raise ToolchainError(f"pip could not download {wheel.name} ({reason})")
    return next(directory.glob("*.whl"))


def _unpack_conda_package(package: CondaPackage, scratch: Path, destination: Path) -> None:
    try:
        from rattler import Channel, Client, package_streaming
    except ImportError as error:
        raise ToolchainError("py-rattler is missing (pip install py-rattler)") from error

    channel = os.environ.get(CHANNEL_VARIABLE) or "conda-forge"
    archive, contents = scratch / Path(package.name).name, scratch / "contents"
    try:
        url = Channel(channel).base_url + package.name
        if url.startswith("file:"):  # rattler's client does not read these
            urllib.request.urlretrieve(url, archive)
        else:
            client = Client.default_client(timeout=_TIMEOUT_SECONDS)
            asyncio.run(package_streaming.download_to_path(client, url, archive))
    except Exception as error:  # rattler's exceptions share no base class
        reason = str(error).partition("\n")[0]
        raise ToolchainError(f"{channel} did not supply {package.name} ({reason})") from error
    _check_hash(package, archive)
    package_streaming.extract(archive, contents)
    for path in list(contents.rglob("*")):
        relative = path.relative_to(contents)
        if (path.is_symlink() or path.is_file()) and _keeps(package, str(relative)):
            (destination / relative).parent.mkdir(parents=True, exist_ok=True)
            path.rename(destination / relative)


def _keeps(package: CondaPackage | Wheel, name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in package.keep)


def _check_hash(package: CondaPackage | Wheel, archive: Path) -> None:
    found = hashlib.sha256(archive.read_bytes()).hexdigest()
    if found != package.sha256:
        raise ToolchainError(f"{archive.name} has sha256 {found}, not the pinned {package.sha256}")
