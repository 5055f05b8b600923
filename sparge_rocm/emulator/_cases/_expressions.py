"""C++ expressions, for which the compiler picks the instructions. They build for the host too.

Each runs on the vector unit, and again with uniform operands, which steers it to the scalar unit.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ...codegen._build import compile_source
from ._case import Array, Case, Job, Launcher

COUNT = 256
UNITS = {"vector": (1, COUNT), "scalar": (COUNT, 1)}  # workgroups and threads

ANY_INTEGER = [
    "a * b + c",
    "(a - b) ^ ~c",
    "(a & b) | (~a & c)",
    "~(a & b) + ~(b | c) + (a | ~c)",
    "a << (b & (8 * sizeof(T) - 1))",
    "a >> (b & (8 * sizeof(T) - 1))",
    "(b | 2) == T(-1) ? 0 : a / (b | 2)",
    "(b | 2) == T(-1) ? 0 : a % (b | 2)",
    "a / 7 + b % 10",
    "min(min(a, b), c) - max(max(a, b), c)",
    "min(max(a, T(5)), T(100))",
    "(a < b) + 2 * (b >= c) + 4 * (a == c) + 8 * (a > 1000)",
    "a & 16 ? b : c",
    "(a >> 3 & 31) + (T(b << 4) >> 6)",
    "sizeof(T) == 1 ? 0 : __builtin_elementwise_add_sat(a, b)",
    "sizeof(T) == 1 ? 0 : __builtin_elementwise_sub_sat(a, b)",
    "bits(float(a))",
]
EXPRESSIONS = {
    **dict.fromkeys(("i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64"), ANY_INTEGER),
    "unsigned": [
        "__builtin_popcount(a) + b",
        "(a ? __builtin_clz(a) : 32) + 64 * (b ? __builtin_ctz(b) : 32)",
        "__builtin_clrsb(a)",
        "__builtin_bitreverse32(a) ^ __builtin_bswap32(b)",
        "__builtin_rotateleft32(a, b)",
        "((1u << (a & 31)) - 1) << (b & 31)",
        "a >> (b & 31) & ((1u << (c & 31)) - 1)",
        "(a | 1u << (b & 31)) & ~(1u << (c & 31))",
        "(a & 0xFFFFFF) * (b & 0xFFFFFF) + c",
        "(int(a << 8) >> 8) * i64(int(b << 8) >> 8) >> 20",
        "(u64(a) * b >> 32) + (i64(int(a)) * int(c) >> 32)",
        "(a & 0xFF00) | (b >> 24) | (c << 16)",
        "(a >> 8 & 255) + i8(b >> 16) * i16(c >> 16)",
        "bits(float(a >> 8 & 255) + float(b >> 24))",
        "(a << 2) + b + ((a + c) << 3) + (a ^ c)",
        "int(a) < 0 ? 0 - a : a",
    ],
    "unsigned long": [
        "__builtin_popcountl(a)",
        "(a ? __builtin_clzl(a) : 64) + 128 * (b ? __builtin_ctzl(b) : 64)",
        "__builtin_bitreverse64(a)",
        "u64(u32(a)) * u32(b) + c",
        "i64(int(a)) * int(b) + c",
        "(a << 3) + b",
        "u64((unsigned __int128)a * b >> 64)",
    ],
    "float": [
        "a * b - c",
        "fma(-a, abs(b), c)",
        "a / b",
        "max(max(a, b), c) + min(a, -c)",
        "min(max(a * b, 0.f), 1.f)",
        "min(max(a, -2.f), 3.f)",
        "__builtin_floorf(a) + __builtin_ceilf(b) + __builtin_truncf(c) + __builtin_rintf(a)",
        "__builtin_copysignf(a, b)",
        "a < b ? -c : abs(c)",
        "T((a <= b) + 2 * !(b > c) + 4 * (a != c) + 8 * __builtin_isunordered(a, b))",
        "T(__builtin_isinf(a) + 2 * __builtin_isnormal(b) + 4 * __builtin_isfinite(c))",
        "abs(a) < 1e9f ? T(int(a) + int(u32(abs(a)))) : 0.f",
        "abs(a) < 1e9f ? T(i64(a * 1e6f)) : 0.f",
        "T(f16(a)) + b",
        "__builtin_elementwise_maximum(a, __builtin_elementwise_minimum(b, c))",
        "T(double(a) * b + c)",
    ],
    "f16": [
        "T(a * b) + c",
        "T(a - T(2)) * T(0.1)",
        "max(a, -b)",
        "a / b",
        "a < b ? c : abs(a)",
        "T(fma(float(a), float(b), float(c) * 3.f))",
    ],
    "f16x2": ["a * b", "a.yx - b", "a + T{1, 1}", "max(a, b.xx)", "T{a.y, c.x}"],
    "i16x2": ["a * b + c", "a.yx - b", "a >> (b & 15)", "a << 3", "min(a, b)", "a + T{-1, 4}"],
    "f32x2": [
        "a * b.yx",
        "a - b.xx",
        "fma(a, -b, c)",
        "a * 2.f",
        "T{a.y, b.x}",
        "__builtin_convertvector(__builtin_convertvector(a, f16x2), T)",
    ],
}
TYPED = [(kind, expression) for kind, each in EXPRESSIONS.items() for expression in each]
FLOATS: dict[str, Any] = {
    "float": np.float32,
    "f32x2": np.float32,
    "f16": np.float16,
    "f16x2": np.float16,
}

PREAMBLE = """
#pragma clang fp contract(off)
using i8 = signed char; using u8 = unsigned char; using i16 = short; using u16 = unsigned short;
using i32 = int; using u32 = unsigned; using i64 = long; using u64 = unsigned long;
using f16 = _Float16;
using f16x2 = f16 __attribute__((ext_vector_type(2)));
using i16x2 = i16 __attribute__((ext_vector_type(2)));
using f32x2 = float __attribute__((ext_vector_type(2)));
#define min __builtin_elementwise_min
#define max __builtin_elementwise_max
#define abs __builtin_elementwise_abs
#define fma __builtin_elementwise_fma
#define bits(x) __builtin_bit_cast(u32, x)
#define BODY(Type, index, ...) {                                                    \\
    using T = Type;                                                                 \\
    const int i = index;                                                            \\
    T a, b, c;                                                                      \\
    const u64 x = in[3 * i], y = in[3 * i + 1], z = in[3 * i + 2];                  \\
    __builtin_memcpy(&a, &x, sizeof(T));                                            \\
    __builtin_memcpy(&b, &y, sizeof(T));                                            \\
    __builtin_memcpy(&c, &z, sizeof(T));                                            \\
    const T result = __VA_ARGS__;                                                   \\
    __builtin_memcpy(out + i, &result, sizeof(T));                                  \\
}
#define ARGUMENTS const u64* __restrict in, u64* __restrict out
#ifdef __HIP__
#define KERNEL extern "C" __attribute__((global)) void
#define CASE(n, Type, ...)                                                                \\
    KERNEL vector##n(ARGUMENTS) BODY(Type, __builtin_amdgcn_workitem_id_x(), __VA_ARGS__) \\
    KERNEL scalar##n(ARGUMENTS) BODY(Type, __builtin_amdgcn_workgroup_id_x(), __VA_ARGS__)
#else
#define CASE(n, Type, ...) \\
    extern "C" void host##n(ARGUMENTS, int j) { while (j--) BODY(Type, j, __VA_ARGS__) }
#endif
"""
SOURCE = PREAMBLE + "".join(f"CASE({n}, {kind}, {text})\n" for n, (kind, text) in enumerate(TYPED))


def cases(arch: str) -> Iterator[Case]:
    for number, (kind, text) in enumerate(TYPED):
        for unit in UNITS:
            yield Case(f"{unit} {kind}: {text}", functools.partial(evaluate, number, unit), None)


def evaluate(number: int, unit: str, arch: str, launch: Launcher) -> Array:
    kind = TYPED[number][0]
    out = np.zeros(COUNT, np.int64)
    tensors = torch.from_numpy(operands(kind).view(np.int64)), torch.from_numpy(out)
    launch(Job(_compiled(arch), f"{unit}{number}", *UNITS[unit], tensors, (False, True)))
    return out.view(FLOATS.get(kind, np.uint64))


@functools.cache
def _compiled(arch: str) -> bytes:
    flags = ("-fwrapv", "-fno-gpu-flush-denormals-to-zero")
    return compile_source("expressions", SOURCE, arch, flags)


def operands(kind: str) -> Array:
    """uint64 [COUNT, 3], with a good share of edge values."""
    random = np.random.default_rng(0)
    if kind in FLOATS:
        shape = (COUNT, 3 * 8 // np.dtype(FLOATS[kind]).itemsize)
        values = random.standard_normal(shape) * 10.0 ** random.integers(-2, 4, shape)
        edges = random.choice([0, 0.5, 1, -1.5, 2.5, np.inf, -np.inf, np.nan], shape)
        mixed = np.where(random.random(shape) < 0.25, edges, values)
        return mixed.astype(FLOATS[kind]).view(np.uint64)
    shape = (COUNT, 3)
    values = random.integers(0, 2**64, shape, np.uint64) >> random.integers(0, 64, shape, np.uint64)
    edges = np.uint64(1) << random.choice(np.array([0, 7, 15, 31, 32, 63], np.uint64), shape)
    mixed = np.where(random.random(shape) < 0.25, edges - (random.random(shape) < 0.5), values)
    return np.where(random.random(shape) < 0.4, ~mixed, mixed)
