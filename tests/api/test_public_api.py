"""A program written against a release keeps working: no name, argument or flag goes or changes.

`python tests/api/test_public_api.py > tests/data/public_api.txt` records a release.
"""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import io
import re
from pathlib import Path
from unittest import mock

import sparge_rocm
from sparge_rocm import cli
from sparge_rocm.cli._bench import _contest, _measure

MODULES = (
    *("", ".cli", ".compat", ".distributed", ".emulator", ".reference"),
    *(".integrations", ".integrations.diffusers", ".integrations.transformers"),
    ".integrations.xdit",
)
COMMANDS = ["demo", "bench", "calibrate", "compare", "doctor", "tune"]
COMMANDS += [f"codegen {name}" for name in ("list", "emit", "build", "report", "toolchain")]


def signature(name, function):
    """A line for each argument, so that a later release may add optional ones."""
    parameters = inspect.signature(function).parameters.values()
    required = [str(p.replace(annotation=p.empty)) for p in parameters if p.default is p.empty]
    yield f"{name}({', '.join(required)})"
    for position, p in enumerate(parameters):
        if p.default is not p.empty:
            place = "keyword" if p.kind is p.KEYWORD_ONLY else f"argument {position}"
            yield f"{name}: {place} {p.name}={p.default!r}"


def members(name, cls):
    for member, value in inspect.getmembers(cls):
        ours = getattr(getattr(value, "fget", value), "__module__", None) or ""
        if ours.startswith("sparge_rocm") and (member == "__init__" or member[0] != "_"):
            path = f"{name}.{member}"
            yield from signature(path, value) if callable(value) else [path]


def flags(command):
    parsers = []
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", lambda p: parsers.append(p)),
        contextlib.suppress(SystemExit),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        cli.main([*command.split(), "--help"])
    for action in parsers[0]._actions:
        for flag in action.option_strings or [action.dest]:
            yield f"sparge-rocm {command} {flag}: nargs={action.nargs}, required={action.required}"
            yield from (f"sparge-rocm {command} {flag} {x}" for x in action.choices or ())


def surface():
    for suffix in MODULES:
        module = importlib.import_module(f"sparge_rocm{suffix}")
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            yield path
            yield from members(path, value) if inspect.isclass(value) else signature(path, value)
    for command in COMMANDS:
        yield from flags(command)
    for row in (_measure.Row, _contest.Result):
        for position, field in enumerate(dataclasses.fields(row)):
            yield f"bench's CSV of {row.__name__}s: column {position} {field.name}"
    root = Path(sparge_rocm.__file__).parents[1]
    files = [root / "setup.py", *root.glob("codegen/*.py"), *root.glob("sparge_rocm/**/*.py")]
    yield from sorted({x for f in files for x in re.findall(r'"(SPARGE_ROCM_\w+)"', f.read_text())})


def test_everything_that_was_released_is_still_there():
    released = (Path(__file__).parents[1] / "data" / "public_api.txt").read_text().splitlines()
    assert len(released) > 400
    assert sorted(set(released) - set(surface())) == []


if __name__ == "__main__":
    print(*surface(), sep="\n")
