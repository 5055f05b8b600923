"""Build the two extensions and, if asked, kernels to ship in the wheel.

    SPARGE_ROCM_PREBUILD="default-bf16 head_dim=128" pip wheel --no-deps .

takes the filters of `sparge-rocm codegen build`, or "all". SPARGE_ROCM_PREBUILD_ARCH lists the
architectures; the default is gfx942.
"""

import os
import shutil
import sys
from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension
from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

HIP_CSRC = Path("hip_csrc")
TIMING = Path("sparge_rocm/emulator/_timing")
PREBUILD = os.environ.get("SPARGE_ROCM_PREBUILD", "").split()
PREBUILD_ARCH = os.environ.get("SPARGE_ROCM_PREBUILD_ARCH", "").replace(",", " ").split()
PREBUILD_REQUIRES = ["msgpack", "pip", "py-rattler>=0.30", "pyelftools", "tqdm"]  # for codegen/


class BuildPackage(build_py):
    def run(self) -> None:
        if self.editable_mode:
            if PREBUILD:
                sys.exit("SPARGE_ROCM_PREBUILD needs a wheel; run `sparge-rocm codegen build`.")
            super().run()
            return
        package = Path(self.build_lib, "sparge_rocm")
        # An earlier build's kernels, or headers since deleted, must not reach this wheel.
        for stale in (package / "codegen", package / "hip_csrc"):
            shutil.rmtree(stale, ignore_errors=True)
        super().run()
        if PREBUILD:
            prebuild(package / "codegen" / "prebuilt")


def prebuild(directory: Path) -> None:
    sys.path.insert(0, str(Path(__file__).parent))
    from codegen import _build, _catalog, _errors

    try:
        specs = _catalog.select(term for term in PREBUILD if term != "all")
        for arch in PREBUILD_ARCH or ["gfx942"]:
            _build.ship(specs, arch, directory)
    except (ValueError, _errors.BuildError) as error:
        sys.exit(f"SPARGE_ROCM_PREBUILD: {error}")


def files(directory: Path, *patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in directory.glob(pattern))


setup(
    # In a checkout, sparge_rocm/codegen is a link to codegen/. An sdist holds only the original.
    packages=sorted(
        {*find_packages(include=["sparge_rocm*"]), "sparge_rocm.codegen", "sparge_rocm.hip_csrc"}
    ),
    package_dir={"sparge_rocm.codegen": "codegen", "sparge_rocm.hip_csrc": str(HIP_CSRC)},
    package_data={"sparge_rocm": ["py.typed", "*.pyi"], "sparge_rocm.hip_csrc": ["**/*.hpp"]},
    include_package_data=False,
    ext_modules=[
        Pybind11Extension(
            "sparge_rocm._C",
            sources=files(HIP_CSRC, "*.cpp"),
            depends=files(HIP_CSRC, "*.hpp", "host/*.hpp"),
            include_dirs=[str(HIP_CSRC)],
            libraries=["dl"],
            extra_compile_args=["-Wall", "-Wextra"],
            cxx_std=17,
        ),
        Pybind11Extension(
            "sparge_rocm.emulator._timing._replay",
            sources=files(TIMING, "*.cpp"),
            depends=files(TIMING, "*.hpp"),
            extra_compile_args=["-Wall", "-Wextra"],
            cxx_std=17,
        ),
    ],
    cmdclass={"build_py": BuildPackage},
    setup_requires=PREBUILD_REQUIRES if PREBUILD else [],
)
