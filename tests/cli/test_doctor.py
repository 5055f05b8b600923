import re
import subprocess

import pytest
from hip_runtime import hip_runtime_library

from sparge_rocm.cli import _devices, _doctor
from sparge_rocm.codegen import _pins, _storage, _toolchain

# It is built against HIP's headers, so the layout of the properties is HIP's own.
TWO_GPUS = """
#include <hip/hip_runtime_api.h>
#include <string.h>
hipError_t hipRuntimeGetVersion(int* version) { *version = 60443482; return hipSuccess; }
hipError_t hipGetDeviceCount(int* count) { *count = 2; return hipSuccess; }
hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device) {
    memset(properties, 1, sizeof *properties);
    strcpy(properties->name, device ? "Second" : "First");
    strcpy(properties->gcnArchName, device ? "gfx1100" : "gfx950:sramecc+:xnack-");
    properties->multiProcessorCount = 256;
    properties->clockRate = 1234000;
    properties->totalGlobalMem = 288ull << 30;
    return hipSuccess;
}
"""
CRASH = "int hipRuntimeGetVersion(int* version) { __builtin_trap(); }"


@pytest.fixture
def fake_runtime(tmp_path, monkeypatch):
    def install(source):
        (tmp_path / "lib").mkdir()
        headers = _toolchain.ensure(_pins.HIP_HEADERS) / "triton/backends/amd/include"
        options = ["-shared", "-fPIC", "-D__HIP_PLATFORM_AMD__", f"-I{headers}", "-x", "c", "-"]
        library = tmp_path / "lib/libamdhip64.so"
        subprocess.run(["cc", *options, "-o", library], input=source, text=True, check=True)
        monkeypatch.setenv("ROCM_PATH", str(tmp_path))

    return install


@pytest.fixture(autouse=True)
def ignore_the_runtime_of_torch(monkeypatch):
    monkeypatch.setattr(_devices, "_PACKAGES", ())


def test_a_real_runtime_without_a_device_says_so(cli, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(hip_runtime_library().parents[1]))
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "")
    outcome = cli("doctor")
    assert outcome.status == 0
    assert outcome.field("runtime").startswith("HIP 6.3.")
    assert "no ROCm-capable device" in outcome.field("devices")
    assert "no ROCm-capable device" in cli("codegen", "list", "--arch", "native").error


def test_devices_are_listed_with_what_serves_them(cli, fake_runtime):
    fake_runtime(TWO_GPUS)
    outcome = cli("doctor")
    assert outcome.field("runtime").startswith("HIP 6.4.43482, ")
    assert outcome.field("device 0") == "First, gfx950, 256 CUs, 288 GiB: CK kernels build for it"
    assert _devices.survey().devices[0].peak_kilohertz == 1234000
    assert "no CK kernels" in outcome.field("device 1")
    assert "for gfx950" in cli("codegen", "list", "keybits", "--arch", "native").err


def test_the_runtime_that_a_package_bundles_comes_first(cli, fake_runtime, tmp_path, monkeypatch):
    fake_runtime(TWO_GPUS)
    bundled = tmp_path / "site/bundle/lib/libamdhip64.so.7"
    bundled.parent.mkdir(parents=True)
    bundled.write_bytes((tmp_path / "lib/libamdhip64.so").read_bytes())
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(_devices, "_PACKAGES", ("absent", "bundle"))
    assert cli("doctor").field("runtime").endswith(str(bundled))


def test_the_versions_of_rocm_the_driver_and_aiter_are_shown(cli, tmp_path, monkeypatch):
    for name, text in {
        ".info/version": "7.2.0-43",
        "modules/amdgpu/version": "6.16.6",
        "amd_aiter-0.1.9.dist-info/METADATA": "Name: amd_aiter\nVersion: 0.1.9",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.setattr(_doctor, "_MODULES", tmp_path / "modules")
    monkeypatch.syspath_prepend(tmp_path)
    outcome = cli("doctor")
    assert f"7.2.0-43 ({tmp_path})" in outcome.field("ROCm")
    assert outcome.field("driver") == "amdgpu 6.16.6"
    assert outcome.field("aiter").startswith("0.1.9 (amd-aiter)")


def test_it_survives_a_crashing_runtime_and_downloads_nothing(
    cli, fake_runtime, tmp_path, monkeypatch
):
    fake_runtime(CRASH)
    monkeypatch.setenv(_storage.TOOLCHAIN_VARIABLE, str(tmp_path / "absent"))
    outcome = cli("doctor")
    assert "asking the HIP runtime failed" in outcome.field("devices")
    assert "not fetched yet" in outcome.field("toolchain")
    assert not (tmp_path / "absent").exists()


def test_a_broken_setting_is_a_problem(cli, monkeypatch):
    monkeypatch.setenv(_toolchain.COMPILER_VARIABLE, "no-such-compiler")
    outcome = cli("doctor")
    assert outcome.status == 1
    assert "no-such-compiler" in outcome.field("PROBLEM")


def test_options_of_the_check_are_not_ignored_without_it(cli):
    assert "--check" in cli("doctor", "--emulate").error
    assert "--quick" in cli("doctor", "--check", "--only", "ck").error
    assert "--only" in cli("doctor", "--quick", "keybits").error


def test_the_report_of_a_check_begins_with_the_environment(cli, tmp_path):
    outcome = cli(
        "doctor",
        "--check",
        "attention_vsa_fp16_d64_m128_masked",
        "pv_skip=none",
        "quant=none",
        "--emulate",
    )
    assert outcome.status == 0, outcome.out
    report = (tmp_path / "sparge_rocm_check.txt").read_text()
    assert outcome.field("toolchain") in report
    assert re.search(r"sparge_attention_vsa_fp16_d64_m128_masked\b.*\n    passed", report)
