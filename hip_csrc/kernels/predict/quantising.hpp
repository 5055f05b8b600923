// 8-bit operands for the attention kernels.
#pragma once

#include "kernels/predict/wave.hpp"

namespace sparge::prediction {

constexpr float kInt8Max = 127.0f;
constexpr float kFp8Max = 240.0f; // of e4m3fnuz; gfx950's e4m3 reaches further

// Zero for a scale of zero, so that all-zero input quantises to zeros.
CK_TILE_DEVICE float inverse_of(float scale) {
    return scale >= __FLT_MIN__ ? __builtin_amdgcn_rcpf(scale) : 0.0f;
}

// Multiplies every token by a Hadamard matrix, which spreads the few large channels of real
// activations over all of them. Applied to both Q and K, it multiplies q.k by the head dimension.
template <typename Slice, typename Values>
CK_TILE_DEVICE Values rotate(Values values) {
    auto& registers = values.get_thread_buffer();
    constexpr index_t kRegisters = Values::get_thread_buffer_size();
    static_for<0, integer_log2_floor(Slice::kVector), 1>{}([&](auto stage) {
        static_for<0, kRegisters, 1>{}([&](auto low) {
            constexpr auto high = number<low | 1 << stage>{};
            if constexpr (low.value != high.value) {
                const float sum = registers[low] + registers[high];
                registers(high) = registers[low] - registers[high];
                registers(low) = sum;
            }
        });
    });

    // DPP can pair a lane with lane ^ 1, ^ 2, ^ 7 or ^ 8. These four are a basis, and `parity`
    // picks the lane bits whose sum is the lane's coordinate along each.
    const auto butterfly = [&]<Dpp kPartner>(constant<kPartner>, index_t parity) {
        const float sign = __builtin_popcount(lane() & parity) & 1 ? -1.0f : 1.0f;
        static_for<0, kRegisters, 1>{}(
            [&](auto i) { registers(i) += sign * from_lane<kPartner>(registers[i]); });
    };
    butterfly(constant<Dpp::xor_1>{}, 0b0101);
    butterfly(constant<Dpp::xor_2>{}, 0b0110);
    butterfly(constant<Dpp::xor_7>{}, 0b0100);
    if constexpr (Slice::kChannelLanes == 16) {
        butterfly(constant<Dpp::xor_8>{}, 0b1000);
    }
    return values;
}

// Writes the first `rows` rows, each divided by its scale.
template <typename Slice, typename Values>
CK_TILE_DEVICE void store_int8(int8_t* target, index_t rows, const Values& values,
                               const typename Slice::PerRow& scales) {
    const auto inverses = tile_elementwise_in(inverse_of, scales);
    typename Slice::template Tile<int8_t> bytes;
    Slice::sweep([&](auto element, auto row, auto) {
        // At this magnitude a float's last place is 1, so its low byte is the rounded product.
        bytes(element) = bit_cast<int32_t>(fmaf(values[element], inverses[row], 0x1.8p23f));
    });
    auto window = Slice::window(target, rows);
    store_tile(window, bytes);
}

// Writes a slice into its columns of a transposed tile of fp8, each channel divided by its scale.
// A lane's rows are adjacent, so they make whole dwords.
template <typename Slice, typename Values>
CK_TILE_DEVICE void store_fp8_transposed(uint8_t* first_column, index_t pitch, const Values& values,
                                         const typename Slice::PerChannel& inverses) {
    using Words = ext_vector_t<int32_t, Slice::kLaneRows / 4>;
    uint8_t* corner = first_column + lane() % Slice::kChannelLanes * Slice::kVector * pitch +
                      lane() / Slice::kChannelLanes * Slice::kLaneRows;
    static_for<0, Slice::kVector, 1>{}([&](auto channel) {
        const auto scaled = [&](index_t row) {
            return values.get_thread_buffer()[row * Slice::kVector + channel] *
                   inverses.get_thread_buffer()[channel];
        };
        Words words;
        static_for<0, Slice::kLaneRows, 4>{}([&](auto row) {
            const int32_t half =
                __builtin_amdgcn_cvt_pk_fp8_f32(scaled(row), scaled(row + 1), 0, false);
            words[row / 4] =
                __builtin_amdgcn_cvt_pk_fp8_f32(scaled(row + 2), scaled(row + 3), half, true);
        });
        *reinterpret_cast<Words*>(corner + channel * pitch) = words;
    });
}

} // namespace sparge::prediction
