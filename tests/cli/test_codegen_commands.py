import subprocess
import sys
from pathlib import Path

import pytest

from sparge_rocm.cli import _CODEGEN_COMMANDS, _COMMANDS
from sparge_rocm.codegen import _catalog, _storage
from sparge_rocm.codegen._code_object import CodeObject


@pytest.mark.parametrize("command", ["", *_COMMANDS, *(f"codegen {c}" for c in _CODEGEN_COMMANDS)])
def test_every_command_has_help(cli, command):
    status, out, _ = cli(*command.split(), "--help")
    assert status == 0
    assert out.startswith(f"usage: sparge-rocm {command}")


def test_codegen_and_doctor_load_no_torch_and_no_hip_python():
    code = """
import sys
from sparge_rocm.cli import main
assert main(["codegen", "build", "keybits"]) == main(["doctor"]) == 0
assert not {"torch", "triton", "hip"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_closed_pipe_is_no_error_to_report():
    command = [sys.executable, "-m", "sparge_rocm", "codegen", "list", "kstats"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141


def test_build_writes_the_kernel_and_list_shows_it(cli):
    assert cli("codegen", "build", "keybits", "-j", 2, "-o", "out").status == 0
    code_object = CodeObject.parse(Path("out/sparge_keybits.hsaco").read_bytes())
    assert list(code_object.kernels) == ["sparge_keybits"]
    assert cli("codegen", "list", "keybits").out.split() == ["sparge_keybits", "built"]
    assert "0 compiled, 1 up to date" in cli("codegen", "build", "keybits").out


def test_emit_writes_one_stub_per_instance(cli):
    assert cli("codegen", "emit", "head_dim=64", "-o", "stubs").status == 0
    written = {path.stem: path.read_text() for path in Path("stubs").glob("*.hip")}
    assert written == {spec.name: spec.source for spec in _catalog.select(["head_dim=64"])}


def test_toolchain_names_directories_that_exist(cli):
    status, out, _ = cli("codegen", "toolchain")
    assert status == 0
    assert "clang" in out
    assert all(Path(line.rpartition(": ")[2]).exists() for line in out.splitlines())


def test_build_refuses_to_fill_a_cache_that_it_cannot_write(cli, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv(_storage.CACHE_VARIABLE, str(tmp_path / "file"))
    assert _storage.CACHE_VARIABLE in cli("codegen", "build", "keybits").error


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("dtype=fp64", "fp16, bf16"), ("--arch gfx1100", "gfx942"), ("-j 0", "at least 1")],
)
def test_bad_arguments_end_in_one_line(cli, arguments, cause):
    assert cause in cli("codegen", "build", *arguments.split()).error
