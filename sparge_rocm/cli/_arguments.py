"""Argument types that several commands share."""

import argparse
from pathlib import Path


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def require_directory(option: str, path: Path) -> None:
    """Fail before long work whose result could not be written."""
    if not path.parent.is_dir():
        raise ValueError(f"{option} {path}: there is no directory {path.parent}")
