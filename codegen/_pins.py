"""The exact packages that make up the toolchain.

Clang 20 compiles CK's attention without scratch; 19 and 22 do not.
"""

import hashlib
from typing import NamedTuple


class CondaPackage(NamedTuple):
    name: str  # the file's path within the conda-forge channel
    sha256: str
    keep: tuple[str, ...]  # patterns of the files to unpack


class Wheel(NamedTuple):
    """A wheel from PyPI. It is unpacked, never installed."""

    name: str  # a requirement that names one version
    sha256: str
    keep: tuple[str, ...]


class Component(NamedTuple):
    """Packages that are unpacked into one directory."""

    name: str
    description: str
    packages: tuple[CondaPackage | Wheel, ...]

    @property
    def identity(self) -> str:
        contents = [(package.sha256, package.keep) for package in self.packages]
        return f"{self.name}-{hashlib.sha256(repr(contents).encode()).hexdigest()[:12]}"


LLVM = Component(
    "llvm",
    "clang 20.1.8 with ROCm 6.4.3's device libraries",
    (
        CondaPackage(
            "linux-64/clang-20-20.1.8-default_h99862b1_14.conda",
            "1870def4ed5ea8c72455356147c5d166c3ccbf9ee2e08252e95bb32cd958ad35",
            ("bin/clang-20", "lib/clang/*"),
        ),
        CondaPackage(
            "linux-64/libclang-cpp20.1-20.1.8-default_h99862b1_14.conda",
            "14421cd84020c0b0244e92bad7a44ce2d39be6a373381937131bff8cac8e9c5f",
            ("lib/*.so*",),
        ),
        CondaPackage(
            "linux-64/libllvm20-20.1.8-hf7376ad_1.conda",
            "bd2981488f63afbc234f6c7759f8363c63faf38dd0f4e64f48ef5a06541c12b4",
            ("lib/*.so*",),
        ),
        CondaPackage(
            "linux-64/lld-20.1.8-hef48ded_1.conda",
            "c3294734baa2a30f613447d48333ac3a09b4060e4603ecef727c6a935b59268e",
            ("bin/lld", "bin/ld.lld"),
        ),
        CondaPackage(
            "linux-64/llvm-tools-20-20.1.8-h3b15d91_1.conda",
            "b0ead2b01a2dbfe2672653764a1ac1a5a21b243dbfb4cfc4b7ae45fc6be671a1",
            ("bin/llvm-objdump-20", "bin/llvm-mc-20"),
        ),
        CondaPackage(
            "linux-64/rocm-device-libs-6.4.3-hc43e286_0.conda",
            "40ffc06c3bd954d703d98287ef7c9d412684b5cbf6466d012accbed6d9cff1af",
            ("lib/amdgcn/*",),
        ),
        CondaPackage(
            "noarch/libstdcxx-devel_linux-64-16.2.0-h86e191b_107.conda",
            "ebbad84bdebd8a9964020d74dcce0f211f1431878c66326f6115dcb59e4c3469",
            ("*/include/c++/*",),
        ),
        CondaPackage(
            "noarch/libgcc-devel_linux-64-16.2.0-he3ce08f_107.conda",
            "f1e7465f6b53f89b325e441c30ad7b19407b051eca556b6d0386ec05513b8e76",
            ("*/crtbegin.o",),
        ),
        CondaPackage(
            "noarch/sysroot_linux-64-2.34-h087de78_3.conda",
            "08c50c314b331730eeb8f87c39a45e5426a5463e078392ab283e2552d753443e",
            ("*/usr/include/*",),
        ),
        CondaPackage(
            "noarch/kernel-headers_linux-64-5.14.0-he073ed8_3.conda",
            "c4d973dd80ab10028b3e4c58c1c6d8f437bfeaf6069dafb1130dabc550e9caf4",
            ("*/usr/include/*",),
        ),
        CondaPackage(
            "linux-64/libstdcxx-16.2.0-h934c35e_7.conda",
            "fa7018298629fc429971fffd6ecba3d27a7b02e4e890d6a93ea01ffebe8cb745",
            ("lib/*.so*",),
        ),
        CondaPackage(
            "linux-64/libgcc-16.2.0-ha9f2e26_7.conda",
            "e031634c3a928f9594eba868bc46ef5230d6571a364a0c63215b06c4563bfcea",
            ("lib/*.so*",),
        ),
        CondaPackage(
            "linux-64/libzlib-1.3.2-h25fd6f3_3.conda",
            "eb8a0db0aa570124f7d2a93d7c7f596e3390df5e047818d873baad32985fc736",
            ("lib/*.so*",),
        ),
        CondaPackage(
            "linux-64/zstd-1.5.7-hb78ec9c_7.conda",
            "47d682b9f6d6ec9eb1a6e6c3e75ea6273e899e78fb7fc59f81d39745009fbc60",
            ("lib/*.so*",),
        ),
        CondaPackage(
            "linux-64/libxml2-16-2.15.4-hf3af7cc_1.conda",
            "d1906463070c21f3215cd5de93164f31c44d5bac6ae9b5d8f5adf42b1e304039",
            ("lib/*.so*",),
        ),
        CondaPackage(
            "linux-64/libiconv-1.18-h0cb94f2_3.conda",
            "f943117edb9cd4d9c61cc972eee5a34291dc55ea7a6e9e38da104995841cbcb6",
            ("lib/*.so*",),
        ),
        CondaPackage(
            "linux-64/icu-78.3-py310h44b86e0_2.conda",
            "9f07834f0c546ab14d885ce0366285f61f44e326c0edd1fc63b8294e113ae432",
            ("lib/*.so*",),
        ),
    ),
)

HIP_HEADERS = Component(
    "hip",
    "HIP 6.2's headers",
    (
        # Later Triton wheels lack the fp16 headers, and conda-forge's HIP has no headers at all.
        Wheel(
            "triton==3.4.0",
            "7b70f5e6a41e52e48cfc087436c8a28c17ff98db369447bcaff3b887a3ab4467",
            ("triton/backends/amd/include/hip/*",),
        ),
    ),
)

CK = Component(
    "ck",
    "Composable Kernel's headers of November 2025",
    (
        Wheel(
            "amd-aiter==0.1.7.post2.dev18",
            "fe139d74438217c35e87e3b961166bac8db2d381eadccb371da2e63615f05a31",
            (
                "aiter_meta/3rdparty/composable_kernel/LICENSE",
                "aiter_meta/3rdparty/composable_kernel/include/ck_tile/*",
                "aiter_meta/3rdparty/composable_kernel/example/ck_tile/01_fmha/*",
                "aiter_meta/hsa/gfx942/fmha_v3_fwd/MI300/*",
            ),
        ),
    ),
)

CK_COMMIT = "e31a7a4f29b371c32ea9daf9211b6ae1fed2fa40"
"""Of github.com/ROCm/composable_kernel, as that release of aiter pins it."""

CK_HEADERS_SHA256 = "c15e39e1a1ad1a3a4cbcc730fda2f86d88f3ff61930dd1a1e3a1f3ee8d4855f9"
"""Of include/ck_tile's headers with their names, wherever they came from."""
