from typing import NamedTuple

import pytest

from sparge_rocm.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def field(self, label):
        """The text after the first label of that name."""
        line = next(line for line in self.out.splitlines() if line.startswith(label + " "))
        return line.removeprefix(label).strip()

    @property
    def error(self):
        """The line in which a failed command must end."""
        assert self.status in (1, 2)
        last = self.err.splitlines()[-1]
        assert "error: " in last
        return last


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run `sparge-rocm ...` in this process, in an empty directory."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return run
