"""Fetch the pinned compiler and headers now, rather than at the first build."""

import argparse

from sparge_rocm.codegen import _toolchain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none: environment variables choose the toolchain, for the library as well."""


def run(args: argparse.Namespace) -> int:
    for component in _toolchain.components_in_use():
        print(f"{component.description}: {_toolchain.ensure(component)}")
    if compiler := _toolchain.chosen_compiler():
        print(f"{_toolchain.COMPILER_VARIABLE}: {compiler}")
    if root := _toolchain.chosen_ck_root():
        print(f"{_toolchain.CK_VARIABLE}: {root}")
    return 0
