// A BlockLut from what its Python namesake says of itself.
#pragma once

#include <array>
#include <cstdint>

#include "host/runtime.hpp"
#include "pattern_args.hpp"

namespace sparge::host {

using LutAddresses = std::array<Address, 6>;
using LutStrides = std::array<int64_t, 3>;

inline BlockLut block_lut(const LutAddresses& addresses, const LutStrides& strides) {
    const auto& [indices, counts, mask_ids, boxes, bitmasks, starts] = addresses;
    return {pointer<const int32_t>(indices),
            pointer<const ListEnds>(counts),
            pointer<const int32_t>(mask_ids),
            pointer<const Box>(boxes),
            pointer<const uint32_t>(bitmasks),
            pointer<const int32_t>(starts),
            strides[0],
            int32_t(strides[1]),
            int32_t(strides[2])};
}

} // namespace sparge::host
