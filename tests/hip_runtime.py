"""A real HIP runtime, to test what happens when there is no device."""

from sparge_rocm.codegen import _pins, _toolchain

_PACKAGES = {
    "hip-runtime-amd-6.3.3-hecca717_2.conda": (
        "2260ad5df9703f57b4391cd1189a203113e5804d77849dff1969a42769d89ee9"
    ),
    "rocr-runtime-6.3.3-h8077cac_2.conda": (
        "b6abdc6ddde050d91e6d68e56f8dbbfc08964d13f885796208779080eeba9037"
    ),
    "rocm-comgr-6.3.3-h4e8538b_0.conda": (
        "2cd762cd06c2c8cea2d945687165720e90df35a33f48bb833b5a4a925675c22f"
    ),
    "libllvm19-19.1.7-hf7376ad_2.conda": (
        "8310e3bf47af086ef9d4434d69139c888e2c13b66d8815d6dc5e7c272a267538"
    ),
    "libnuma-2.0.18-hb03c661_4.conda": (
        "db0a0fc67104196afe6732ff055b30829f984f4cf1e8efff4ea5b2bbb1640da2"
    ),
    "elfutils-0.194-h849f50c_0.conda": (
        "f71eae7dc8ff9392d225d2d529691b2db16289b7d8009646eeb1adf0caf3937b"
    ),
    "libdrm-2.4.129-h7cc23a3_0.conda": (
        "ea46b0ca0fa16af1f8b329b740e6cd8b4577c5378fa8717b28a885f70668633d"
    ),
}
_SHARED_WITH_CLANG = ("libstdcxx-1", "libgcc-1", "libzlib", "zstd", "libxml2", "libiconv", "icu")

_RUNTIME = _pins.Component(
    "runtime",
    "HIP 6.3.3's runtime",
    (
        *(
            _pins.CondaPackage(f"linux-64/{name}", sha256, ("lib/*.so*",))
            for name, sha256 in _PACKAGES.items()
        ),
        *(
            package
            for package in _pins.LLVM.packages
            if package.name.removeprefix("linux-64/").startswith(_SHARED_WITH_CLANG)
        ),
    ),
)


def hip_runtime_library():
    """The path of libamdhip64.so. Load it in a child process: it brings its own libstdc++."""
    return _toolchain.ensure(_RUNTIME) / "lib" / "libamdhip64.so"
