// Widens an fp8 cache to 16 bits, in either of the two e4m3 formats, on either architecture.
#pragma once

#include "pipelines/panel_gemm.hpp"

namespace sparge::attention {

// torch's float8_e4m3fn, which gfx950 converts, and float8_e4m3fnuz, which gfx942 does. The same
// bits are worth twice as much in `fn`, but for three bytes: 0x80 is -0 in `fn` and NaN in `fnuz`,
// and 0x7f and 0xff are NaN in `fn` and 240 and -240 in `fnuz`.
enum class Fp8 { none, fn, fnuz };

constexpr Fp8 kHardwareFp8 = kGfx950 ? Fp8::fn : Fp8::fnuz;

// Makes elements of type `T` from bytes. Nothing is rounded, and NaN stays NaN, but a zero may lose
// its sign. **The stored value is the widened one times `kFactor`**, which goes into its scale.
template <class T, Fp8 Format, Fp8 Hardware = kHardwareFp8>
class Fp8Widener {
    static_assert(Format != Fp8::none && sizeof(T) == 2);

    // With three bits of mantissa, truncation loses nothing.
    struct Truncate {
        CK_TILE_DEVICE int32_t operator()(ck::fp32x2_t pair) const {
            if constexpr (std::is_same_v<T, ck::fp16_t>) {
                return ck::bit_cast<int32_t>(__builtin_amdgcn_cvt_pkrtz(pair[0], pair[1]));
            } else {
                const auto bits = ck::bit_cast<Words<2>>(pair);
                return zip_halves(bits[0], bits[1], /*high=*/true);
            }
        }
    };

public:
    static constexpr float kFactor = Format == Hardware ? 1 : Format == Fp8::fn ? 2 : 128;

    // In the hardware's own format, four instructions, or two on gfx950. 11 for `fn` on gfx942.
    // Another `pack` makes a word from two floats in its own way, as to scale them.
    template <class Pack = Truncate>
    static CK_TILE_DEVICE Words<2> widen(int32_t four, Pack pack = {}) {
        if constexpr (kGfx950 && Format == Fp8::fn && std::is_same_v<Pack, Truncate>) {
            return {convert_pair<false>(four), convert_pair<true>(four)};
        } else if constexpr (Format == Fp8::fnuz && Hardware == Fp8::fn) {
            return {pack(through_fp16(four)), pack(through_fp16(four >> 16))};
        } else {
            const int32_t bytes = Format == Hardware ? four : halved_as_fnuz(four);
            return {pack(__builtin_amdgcn_cvt_pk_f32_fp8(bytes, false)),
                    pack(__builtin_amdgcn_cvt_pk_f32_fp8(bytes, true))};
        }
    }

    template <int N>
    static CK_TILE_DEVICE Words<2 * N> widen(Words<N> words) {
        Words<2 * N> wide;
#pragma unroll
        for (int word = 0; word < N; ++word) {
            const Words<2> four = widen(int32_t{words[word]});
            wide[2 * word] = four[0];
            wide[2 * word + 1] = four[1];
        }
        return wide;
    }

private:
    static constexpr uint32_t kEachByte = 0x01010101;

    template <bool High>
    static CK_TILE_DEVICE int32_t convert_pair(int32_t four) {
        if constexpr (std::is_same_v<T, ck::fp16_t>) {
            return ck::bit_cast<int32_t>(__builtin_amdgcn_cvt_scalef32_pk_f16_fp8(four, 1, High));
        } else {
            return ck::bit_cast<int32_t>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(four, 1, High));
        }
    }

    // A byte of zeros where `bytes` has `value`, and of ones elsewhere. To v_perm_b32, the selector
    // 12 means zeros, a larger one ones, and a smaller one a part of its operands.
    static CK_TILE_DEVICE uint32_t differs(uint32_t bytes, uint32_t value) {
        return __builtin_amdgcn_perm(~0u, ~0u, bytes ^ (value ^ 12) * kEachByte);
    }

    static CK_TILE_DEVICE int32_t halved_as_fnuz(uint32_t fn) {
        const uint32_t magnitudes = fn & 0x7f * kEachByte;
        const uint32_t numbers = differs(magnitudes, 0x7f);
        return (fn & differs(magnitudes, 0) & numbers) | (0x80 * kEachByte & ~numbers);
    }

    // The two low bytes of `fnuz`, over 128. As the top of an fp16, subnormals are subnormals too.
    static CK_TILE_DEVICE ck::fp32x2_t through_fp16(uint32_t fnuz) {
        const auto value = [](uint32_t byte) {
            const uint16_t bits = (byte & 0x80) << 8 | (byte & 0x7f) << 7;
            return byte == 0x80 ? NAN : float{ck::bit_cast<ck::fp16_t>(bits)};
        };
        return {value(fnuz & 0xff), value(fnuz >> 8 & 0xff)};
    }
};

} // namespace sparge::attention
