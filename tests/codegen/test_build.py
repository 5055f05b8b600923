"""Keys, the cache and the compiler."""

import contextlib
import os
import shutil
import signal
import struct
import subprocess
from dataclasses import dataclass

import pytest
from toy_kernel import ToySpec, finish_build, start_build

from sparge_rocm.codegen import _cache, _compiler, _pins, _storage, _toolchain
from sparge_rocm.codegen._attention import AttentionSpec
from sparge_rocm.codegen._build import build, build_all, cache_key, compile_source, is_built
from sparge_rocm.codegen._code_object import CodeObject
from sparge_rocm.codegen._errors import BuildError, ToolchainError


def adds(code_object, constant):
    return struct.pack("<I", constant) in CodeObject.parse(code_object).image


@pytest.mark.parametrize("arch", _compiler.ARCHITECTURES)
def test_a_build_gives_the_named_kernel_for_the_arch(hip_csrc, arch):
    kernel = CodeObject.parse(build(ToySpec(8), arch)).kernel()
    assert (kernel.name, kernel.arch, kernel.lds_bytes) == ("sparge_toy_lds8", arch, 32)


def test_an_unknown_arch_is_refused(hip_csrc):
    with pytest.raises(ValueError, match=r"gfx1100.*gfx942 or gfx950"):
        build(ToySpec(), "gfx1100")


def test_a_cached_kernel_needs_no_toolchain(hip_csrc, tmp_path, monkeypatch):
    assert not is_built(ToySpec())
    first = build(ToySpec())
    monkeypatch.setenv(_storage.TOOLCHAIN_VARIABLE, str(tmp_path / "absent"))
    assert is_built(ToySpec())
    assert build(ToySpec()) == first
    assert not (tmp_path / "absent").exists()


def test_only_an_included_header_causes_a_rebuild(hip_csrc):
    assert adds(build(ToySpec()), 1234)
    (hip_csrc / "unrelated.hpp").write_text("// Edited.\n")
    assert is_built(ToySpec())
    (hip_csrc / "constant.hpp").write_text("constexpr int kConstant = 4321;\n")
    assert adds(build(ToySpec()), 4321)


def test_the_key_covers_stub_arch_flags_compiler_and_ck(
    hip_csrc, own_compiler, tmp_path, monkeypatch
):
    class Unoptimised(ToySpec):
        flags = ("-O0",)

    class OtherStub(ToySpec):
        kernel_type = "Toy<5>"

    compiler = own_compiler()
    keys = [cache_key(spec) for spec in (ToySpec(), Unoptimised(), OtherStub())]
    keys.append(cache_key(ToySpec(), "gfx950"))
    monkeypatch.setattr(_compiler, "_FLAGS", (*_compiler._FLAGS, "-g"))
    keys.append(cache_key(ToySpec()))
    monkeypatch.setenv(_toolchain.COMPILER_VARIABLE, str(compiler))
    keys.append(cache_key(ToySpec()))
    for release in ("old", "new"):
        header = tmp_path / release / "include/ck_tile/core.hpp"
        header.parent.mkdir(parents=True)
        header.write_text(f"// {release}\n")
        monkeypatch.setenv(_toolchain.CK_VARIABLE, str(tmp_path / release))
        keys.append(cache_key(ToySpec()))
    assert len(set(keys)) == len(keys)


def test_an_edit_during_a_build_does_not_poison_the_entry(hip_csrc, own_compiler, monkeypatch):
    editing = own_compiler(f"sed -i s/1234/4321/ {hip_csrc}/constant.hpp")
    monkeypatch.setenv(_toolchain.COMPILER_VARIABLE, str(editing))
    assert adds(build(ToySpec()), 1234)
    assert adds(build(ToySpec()), 4321)


def test_the_users_compiler_and_ck_need_nothing_fetched(
    hip_csrc, own_compiler, tmp_path, monkeypatch
):
    monkeypatch.setenv(_toolchain.COMPILER_VARIABLE, str(own_compiler()))
    header = tmp_path / "ck/include/ck_tile/core.hpp"
    header.parent.mkdir(parents=True)
    header.write_text("constexpr int kConstant = 777;\n")
    (hip_csrc / "constant.hpp").write_text('#include "ck_tile/core.hpp"\n')
    monkeypatch.setenv(_toolchain.CK_VARIABLE, str(tmp_path / "ck"))
    monkeypatch.setenv(_storage.TOOLCHAIN_VARIABLE, str(tmp_path / "absent"))
    assert adds(build(ToySpec()), 777)
    assert not (tmp_path / "absent").exists()


@pytest.mark.parametrize("variable", [_toolchain.COMPILER_VARIABLE, _toolchain.CK_VARIABLE])
def test_a_wrong_choice_of_toolchain_is_named(hip_csrc, tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, str(tmp_path / "nowhere"))
    with pytest.raises(ToolchainError, match=rf"{variable}=.*nowhere.*unset it"):
        build(ToySpec())


def test_a_compile_error_leads_with_its_cause_and_caches_nothing(hip_csrc, cold_cache):
    (hip_csrc / "constant.hpp").write_text('static_assert(false, "no such tile");\n')
    with pytest.raises(BuildError) as caught:
        build_all([ToySpec()])
    summary = str(caught.value).splitlines()[0]
    assert all(part in summary for part in ("sparge_toy_lds4", "constant.hpp:1", "no such tile"))
    assert not list(cold_cache.glob("*"))


def test_parallel_builds_come_back_in_order(hip_csrc):
    built = build_all([ToySpec(words) for words in (16, 2, 8)], jobs=3)
    assert [CodeObject.parse(code).kernel().lds_bytes for code in built] == [64, 8, 32]


def test_precompiled_headers_change_no_byte():
    spec = AttentionSpec(head_dim=64, masked=True)
    assert compile_source("plain", spec.source, flags=spec.flags) == build(spec)


def test_instances_share_their_precompiled_headers(hip_csrc, cold_cache):
    (hip_csrc / "constant.hpp").write_text(
        "#include <hip/hip_version.h>\nconstexpr int kConstant = 1000 + HIP_VERSION_MAJOR;\n"
    )
    assert all(adds(build(ToySpec(words)), 1006) for words in (2, 3))
    (precompiled,) = cold_cache.glob("*.pch")
    precompiled.write_bytes(precompiled.read_bytes()[:-100])
    assert adds(build(ToySpec(4)), 1006)


def test_eight_processes_compile_a_kernel_once(
    hip_csrc, cold_cache, own_compiler, tmp_path, monkeypatch
):
    counting = own_compiler(f"echo >> {tmp_path}/runs; sleep 2")
    monkeypatch.setenv(_toolchain.COMPILER_VARIABLE, str(counting))
    processes = [start_build(hip_csrc) for _ in range(8)]
    results = {finish_build(process) for process in processes}
    assert [path.name for path in cold_cache.iterdir()] == [cache_key(ToySpec())]
    assert results == {(build(ToySpec()), "")}
    assert (tmp_path / "runs").read_text() == "\n"


@contextlib.contextmanager
def stalled_build(hip_csrc, own_compiler, tmp_path, monkeypatch, before=""):
    """A process, and a pipe that stays open as long as a child of its compiler lives."""
    os.mkfifo(pipe := tmp_path / "pipe")
    script = own_compiler(f'[ -z "$STALL" ] || sleep 600 > {pipe}')
    monkeypatch.setenv(_toolchain.COMPILER_VARIABLE, str(script))
    with start_build(hip_csrc, before, STALL="1", TMPDIR=str(tmp_path)) as victim:
        try:
            with pipe.open() as alive:
                yield victim, alive
        finally:
            victim.kill()


@pytest.mark.parametrize(
    ("sent", "before"),
    [
        (signal.SIGKILL, ""),
        (signal.SIGINT, "import signal; signal.signal(2, signal.default_int_handler)"),
        (
            signal.SIGINT,
            "import signal; signal.signal(2, signal.default_int_handler); "
            "_build.build_all([ToySpec()])",
        ),
    ],
    ids=["killed", "interrupted", "interrupted-in-a-pool"],
)
def test_a_stopped_build_leaves_no_compiler_and_no_lock(
    hip_csrc, own_compiler, tmp_path, monkeypatch, caplog, sent, before
):
    with stalled_build(hip_csrc, own_compiler, tmp_path, monkeypatch, before) as (victim, alive):
        victim.send_signal(sent)
        subprocess.run(["cat"], stdin=alive, check=True, timeout=60)
    assert adds(build(ToySpec()), 1234)
    assert "stuck" not in caplog.text


def test_a_stuck_build_holds_others_up_only_for_a_while(
    hip_csrc, own_compiler, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(_cache, "_PATIENCE_SECONDS", 0.2)
    with stalled_build(hip_csrc, own_compiler, tmp_path, monkeypatch):
        assert adds(build(ToySpec()), 1234)
    assert "stuck" in caplog.text


def test_the_cache_drops_headers_and_then_the_least_recently_used(cold_cache, monkeypatch):
    monkeypatch.setenv(_cache.LIMIT_VARIABLE, "1")
    for age, key in enumerate(("choice.mfma", "used.hsaco", "old.hsaco", "headers.pch")):
        _cache.find_or_make(key, lambda: bytes(250_000))
        os.utime(cold_cache / key, (age, age))
    _cache.find("used.hsaco")
    _cache.find_or_make("new.hsaco", lambda: bytes(500_000))
    assert sorted(os.listdir(cold_cache)) == ["choice.mfma", "new.hsaco", "used.hsaco"]
    monkeypatch.setenv(_cache.LIMIT_VARIABLE, "2G")
    with pytest.raises(BuildError, match="LIMIT_MB='2G' must be a whole number"):
        _cache.find_or_make("other.hsaco", bytes)


def test_a_copy_of_the_pinned_headers_counts_as_them_and_hides_nothing_of_hip(
    hip_csrc, tmp_path, monkeypatch
):
    (hip_csrc / "constant.hpp").write_text(
        "#include <hip/hip_version.h>\nconstexpr int kConstant = 1000 + HIP_VERSION_MAJOR;\n"
    )
    key, include = cache_key(ToySpec()), tmp_path / "rocm/include"
    shutil.copytree(_toolchain.ck_root() / "include/ck_tile", include / "ck_tile")
    (include / "hip").mkdir()
    (include / "hip/hip_version.h").write_text("#define HIP_VERSION_MAJOR 9\n")
    monkeypatch.setenv(_toolchain.CK_VARIABLE, str(include.parent))
    assert cache_key(ToySpec()) == key
    assert adds(build(ToySpec()), 1006)


def test_other_headers_that_do_not_compile_name_the_commit_that_does(
    hip_csrc, tmp_path, monkeypatch
):
    header = tmp_path / "ck/include/ck_tile/core.hpp"
    header.parent.mkdir(parents=True)
    header.write_text("#error too old\n")
    (hip_csrc / "constant.hpp").write_text('#include "ck_tile/core.hpp"\n')
    monkeypatch.setenv(_toolchain.CK_VARIABLE, str(tmp_path / "ck"))
    with pytest.raises(BuildError, match=f"too old.*check out commit {_pins.CK_COMMIT}"):
        build(ToySpec())


def test_a_process_killed_while_writing_leaves_no_entry(hip_csrc, cold_cache):
    die_halfway = """
import contextlib
import os
import shutil
def write_half(path, data):
    open(path, "wb", buffering=0).write(data[: len(data) // 2])
    os.kill(os.getpid(), 9)
pathlib.Path.write_bytes = write_half
"""
    victim = start_build(hip_csrc, before=die_halfway)
    victim.communicate()
    assert victim.returncode == -signal.SIGKILL
    assert not is_built(ToySpec())
    (abandoned,) = cold_cache.glob(".staging-*")
    os.utime(abandoned, (0, 0))
    assert adds(build(ToySpec()), 1234)
    assert os.listdir(cold_cache) == [cache_key(ToySpec())]


DAMAGE = {
    "empty": lambda entry: b"",
    "truncated": lambda entry: entry[: len(entry) // 2],
    "one constant": lambda entry: entry.replace(struct.pack("<I", 1234), struct.pack("<I", 1235)),
    "another kernel": lambda entry: (_cache.kernel_dir() / cache_key(ToySpec(2))).read_bytes(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(hip_csrc, cold_cache, caplog, damage):
    expected, _ = build_all([ToySpec(), ToySpec(2)])
    entry = cold_cache / cache_key(ToySpec())
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    assert build(ToySpec()) == expected
    assert "damaged" in caplog.text
    assert is_built(ToySpec())


def test_a_read_only_cache_still_gives_the_kernel(hip_csrc, cold_cache, obeying_permissions):
    cold_cache.mkdir(parents=True)
    cold_cache.chmod(0o555)
    code_object, stderr = finish_build(start_build(hip_csrc, wrapper=obeying_permissions))
    assert adds(code_object, 1234)
    assert "cannot be cached" in stderr
    assert _storage.CACHE_VARIABLE in stderr


def test_names_leave_out_what_is_switched_off():
    @dataclass(frozen=True)
    class Spec(ToySpec):
        masked: bool = False
        skip: str = "none"

    assert Spec().name == "sparge_toy_lds4"
    assert Spec(2, True, "warp").name == "sparge_toy_lds2_masked_warp"


@dataclass(frozen=True)
class RelatedSpec(ToySpec):
    type_fields = ("group",)

    group: int = 0


def test_a_batch_shares_its_templates_and_changes_no_byte(hip_csrc, monkeypatch):
    shared = []
    precompile = _compiler.Workbench.precompile
    monkeypatch.setattr(
        _compiler.Workbench, "precompile", lambda *a: shared.append(a) or precompile(*a)
    )
    specs = [RelatedSpec(9, group=1), *map(RelatedSpec, (2, 3, 4, 2))]
    together = build_all(specs, jobs=1)
    assert len(shared) == 1
    assert all(map(is_built, specs))
    assert together == [compile_source("alone", spec.source, flags=spec.flags) for spec in specs]


def test_a_failure_stops_what_has_not_started(hip_csrc):
    specs = [ToySpec(1 << 20), *map(ToySpec, range(2, 20))]
    with pytest.raises(BuildError, match="local memory"):
        build_all(specs, jobs=1)
    assert not is_built(specs[-1])


def test_a_build_with_a_shift_that_the_hardware_gets_wrong_is_refused():
    source = """extern "C" __attribute__((global)) void shift() {
        asm volatile("v_lshlrev_b64 v[2:3], v63, v[4:5]" ::: "v2", "v3", "v63");
    }"""
    with pytest.raises(BuildError, match="64-bit shift by v63"):
        compile_source("shift", source)
