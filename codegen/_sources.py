"""What a source includes, found without a compiler."""

import os
import re
from pathlib import Path
from typing import NamedTuple

# codegen/ and hip_csrc/ are siblings: at the root of a checkout, or inside the installed package.
HIP_CSRC = Path(__file__).resolve().parent.parent / "hip_csrc"

_INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


class Includes(NamedTuple):
    headers: dict[str, str]  # the text of our own, by path within hip_csrc/
    libraries: list[str]  # the names of all others, in the order in which they are met


def scan(source: str) -> Includes:
    """Follow includes through hip_csrc/. Conditional ones count whether or not they are taken."""
    found = Includes({}, [])
    _visit(source, "", found)
    return found


def _visit(text: str, directory: str, found: Includes) -> None:
    for name in _INCLUDE.findall(text):
        path = _resolve(name, directory)
        if path is None:
            if name not in found.libraries:
                found.libraries.append(name)
        elif path not in found.headers:
            found.headers[path] = (HIP_CSRC / path).read_text(encoding="utf-8")
            _visit(found.headers[path], os.path.dirname(path), found)


def _resolve(name: str, directory: str) -> str | None:
    for base in (directory, ""):
        path = os.path.normpath(os.path.join(base, name))
        if not path.startswith(("..", "/")) and (HIP_CSRC / path).is_file():
            return path
    return None
