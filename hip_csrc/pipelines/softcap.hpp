// Soft-capping of a product q.k. It comes before any mask.
#pragma once

#include "pattern_args.hpp"
#include "pipelines/wave_shape.hpp"

namespace sparge::attention {

// Whether `cap_small` is valid. It is for NaN, which stays NaN.
CK_TILE_DEVICE bool is_small(float product, Softcap softcap) {
    return !(__builtin_fabsf(product) > 0.5f * softcap.ceiling);
}

// Six plain instructions. The polynomial is within 7e-7 of tanh(x) / x, relatively, up to x = 1/2.
CK_TILE_DEVICE float cap_small(float product, Softcap softcap) {
#pragma clang fp contract(off)
    const float x = product * softcap.inverse, square = x * x;
    const float inner = __builtin_fmaf(square, -0.044750263f, 0.132053487f);
    return product * __builtin_fmaf(square, __builtin_fmaf(square, inner, -0.333281587f), 1);
}

// Any product. A small one gives the bits that `cap_small` does, and an infinite one gives NaN.
CK_TILE_DEVICE float cap(float product, Softcap softcap) {
    const float power = __builtin_amdgcn_exp2f(product * (softcap.inverse * float(2 * M_LOG2E)));
    const float large =
        __builtin_fmaf(__builtin_amdgcn_rcpf(power + 1), -2 * softcap.ceiling, softcap.ceiling);
    const float small = cap_small(product, softcap);
    return is_small(product, softcap) ? small : __builtin_fmaf(product, 0, large);
}

// The derivative of `cap`, from its result.
CK_TILE_DEVICE float cap_slope(float capped, Softcap softcap) {
    const float tanh = capped * softcap.inverse;
    return __builtin_fmaf(-tanh, tanh, 1);
}

} // namespace sparge::attention
