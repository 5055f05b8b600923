"""The markers that follow from what a test runs on. The Makefile's targets select by them."""

import re
from collections import defaultdict

import pytest

from support.runners import Runner


def mark_either_chip(items):
    for item in items:
        if item.path.parent.name == "ck" or _runner_of(item).place == "emulator":
            item.add_marker("either_chip")


def mark_triton(items):
    for item in items:
        is_named = item.path.parent.name != "codegen" and _NAMES_TRITON.search(item.nodeid)
        if is_named or _runner_of(item).backend == "triton":
            item.add_marker("triton")


def mark_full(items, are_complete):
    """Each emulated case may cost a compile, so a test keeps only its first on each back end.

    `default_cases` chooses by ID instead, also for a test with no runner. Cases on the CPU and on
    a GPU are quick, and all stay. Of two first cases, Triton's waits for `make test-triton`.
    """
    tests = defaultdict(list)
    for item in items:
        tests[item.parent, getattr(item, "originalname", item.name)].append(item)
    for cases in tests.values():
        first = cases[0]
        if marker := first.get_closest_marker("default_cases"):
            slow = [x for x in cases if _runner_of(x).place in ("emulator", None)]
            kept = [x for x in slow if re.search(marker.args[0], x.callspec.id)]
            if are_complete and not kept:
                raise pytest.UsageError(f"default_cases matches nothing beside {first.nodeid}")
        else:
            slow = [x for x in cases if _runner_of(x).place == "emulator"]
            kept = list({_runner_of(x): x for x in reversed(slow)}.values())
            for item in kept:
                if len(kept) > 1 and _runner_of(item).backend == "triton":
                    item.add_marker("twin_of_ck")
        for item in set(slow).difference(kept):
            item.add_marker("full")


def _runner_of(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return next((x for x in parameters if isinstance(x, Runner)), _NO_RUNNER)


_NO_RUNNER = Runner(None, None)
# Triton's own tests, and those that compile its kernels without running them.
_NAMES_TRITON = re.compile(r"triton|interpreter|^tests/kernels/.*gfx942")
