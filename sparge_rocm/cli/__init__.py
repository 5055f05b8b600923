"""The `sparge-rocm` command."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from sparge_rocm._version import __version__

__all__ = ["main"]

# Command NAME is the module _NAME, with `add_arguments(parser)` and `run(args) -> int`.
_COMMANDS = {
    "demo": "run sparse attention on a real model's Q, K and V",
    "bench": "time sparse attention against dense kernels and write a CSV file",
    "calibrate": "find per-head thresholds for an error budget",
    "compare": "run an image or video pipeline dense and sparse, and show the difference",
    "tune": "time the kernels on this GPU, and keep the fastest and the break-even",
    "codegen": "list, emit, build and measure the CK-tile kernels",
    "doctor": "show the devices, runtime, compiler and cache, or check and time a GPU",
}
_CODEGEN_COMMANDS = {
    "list": "show the instances and which are built",
    "emit": "write the instances' source stubs",
    "build": "compile instances into the cache",
    "report": "measure registers, LDS, scratch, instructions and modelled cycles",
    "toolchain": "fetch the pinned compiler and headers",
}
_TRACEBACK_VARIABLE = "SPARGE_ROCM_TRACEBACK"


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="sparge-rocm", description="Block-sparse attention for AMD MI300X."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    _add_commands(parser, _COMMANDS)
    try:
        args = parser.parse_args(argv)
        status: int = args.run(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit
        return 128 + signal.SIGPIPE
    except (ImportError, MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        if os.environ.get(_TRACEBACK_VARIABLE):
            raise
        _print_error(error)
        return 1


class _CommandParser(argparse.ArgumentParser):
    """Imports its command only when chosen: `doctor` and `codegen` must not load torch."""

    def __init__(self, *, command: str, **options: Any) -> None:
        super().__init__(**options)
        self._command = command

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self._command == "codegen":
            _add_commands(self, _CODEGEN_COMMANDS)
        else:
            module = importlib.import_module(f"{__name__}._{self._command}")
            self.description = module.__doc__
            module.add_arguments(self)
            self.set_defaults(run=module.run)
        return super().parse_known_args(args, namespace)


def _add_commands(parser: argparse.ArgumentParser, commands: Mapping[str, str]) -> None:
    choices = parser.add_subparsers(title="commands", required=True, parser_class=_CommandParser)
    choices.metavar = "{" + ",".join(commands) + "}"
    for name, summary in commands.items():
        choices.add_parser(name, help=summary, command=name)


def _print_error(error: Exception) -> None:
    """The summary goes last, below any detail such as a compiler's output."""
    summary, _, detail = str(error).strip().partition("\n")
    if detail:
        print(detail, file=sys.stderr)
    print(f"sparge-rocm: error: {summary or type(error).__name__}", file=sys.stderr)
