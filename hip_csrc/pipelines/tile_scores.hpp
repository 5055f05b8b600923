// A wave's scores of one tile, and their weights.
//
// All of it is unpacked, because packed fp32 instructions cannot run beside any wave's MFMA.
#pragma once

#include "pipelines/config.hpp"
#include "pipelines/interleave.hpp"
#include "pipelines/panel_gemm.hpp"

namespace sparge::attention {

// Rounds two floats to nearest, in 16 bits.
template <class T>
CK_TILE_DEVICE int32_t round_pair(float low, float high) {
    if constexpr (kGfx950) {
        using Half = std::conditional_t<std::is_same_v<T, ck::fp16_t>, _Float16, __bf16>;
        using Pair = Half __attribute__((ext_vector_type(2)));
        return ck::bit_cast<int32_t>(__builtin_convertvector(ck::fp32x2_t{low, high}, Pair));
    } else if constexpr (std::is_same_v<T, ck::fp16_t>) {
        // Only a product can be rounded straight into either half of a register, with no packing
        // step. The empty assembly keeps the compiler from dropping the factor.
        float one = 1;
        asm("" : "+s"(one));
        return ck::bit_cast<int32_t>(ck::fp16x2_t{T(low * one), T(high * one)});
    } else {
        // gfx942 has no such conversion: add half a unit to both floats at once, keep the top bits.
        const uint64_t bits =
            ck::bit_cast<uint64_t>(ck::fp32x2_t{low, high}) + 0x0000'8000'0000'8000;
        return __builtin_amdgcn_perm(bits >> 32, bits, 0x07060302);
    }
}

// A score in log2 units is its element of `panels` times its row's `factor`.
template <class C>
struct TileScores {
    using Shape = typename C::Shape;
    using PerRow = typename Shape::PerRow;

    static constexpr int kElements = C::kKeyPanels * kPerLane;

    Panel<float, Shape> panels[C::kKeyPanels];
    PerRow factor;
    PerRow largest; // of this lane's elements. It passes over NaN.

    static constexpr int row_of(int element) { return element % kPerLane / Shape::kRun; }

    CK_TILE_DEVICE float operator[](int element) const {
        return panels[element / kPerLane][element % kPerLane];
    }

    CK_TILE_DEVICE float lane_max(int row) const { return largest[row] * factor[row]; }

    // Takes over elements Begin .. End - 1 of the products, which come in order.
    template <int Begin, int End, class Products>
    CK_TILE_DEVICE void admit(const Products (&products)[C::kKeyPanels]) {
#pragma unroll
        for (int element = Begin; element < End; ++element) {
            const int panel = element / kPerLane, i = element % kPerLane;
            if constexpr (C::kInt8) {
                panels[panel].set(i, float(products[panel][i]));
            } else {
                panels[panel] = products[panel];
            }
            include(element);
            if (element % 2 == 1) {
                settle(largest[row_of(element)]);
            }
        }
    }

    // Makes a row's factor 1. Fused with the subtraction of a maximum, it would keep the maximum's
    // rounding error, which for huge scores is enough to overflow the exponential.
    template <class Chosen>
    CK_TILE_DEVICE void apply_factor(Chosen chosen) {
        PerRow applied;
#pragma unroll
        for (int row = 0; row < Shape::kRows; ++row) {
            const bool applies = chosen(row);
            applied[row] = applies ? factor[row] : 1;
            factor[row] = applies ? 1 : factor[row];
        }
#pragma unroll
        for (auto& panel : panels) {
            panel.update([&](float x, int i) {
#pragma clang fp contract(off)
                return x * applied[row_of(i)];
            });
        }
    }

    CK_TILE_DEVICE void apply_factor() {
        apply_factor([](int) { return true; });
    }

    // After the scores have changed.
    CK_TILE_DEVICE void find_largest() {
#pragma unroll
        for (int element = 0; element < kElements; ++element) {
            include(element);
        }
    }

    // The sum of this lane's elements from `first` on. Unlike their maximum, it shows a NaN.
    CK_TILE_DEVICE float lane_sum(int first = 0) const {
        float sum = -0.0f;
#pragma unroll
        for (int element = first; element < kElements; ++element) {
            sum += (*this)[element];
        }
        return sum;
    }

private:
    CK_TILE_DEVICE void include(int element) {
        float& so_far = largest[row_of(element)];
        const bool first = element < kPerLane && element % Shape::kRun == 0;
        so_far = first ? (*this)[element] : __builtin_fmaxf(so_far, (*this)[element]);
    }
};

// The weights exp2(score - origin) of a tile, rounded for the product with V, and their sums.
template <class C>
struct TileWeights {
    using Scores = TileScores<C>;
    using PerRow = typename Scores::PerRow;
    using T = typename C::PvElement;

    PackedPanel<T> panels[C::kKeyPanels];
    PerRow sums; // this lane's part
    float exact[Scores::kElements];

    // These two take elements First and First + 1.
    template <int First>
    CK_TILE_DEVICE void round() {
        const float low = exact[First], high = exact[First + 1];
        int32_t& word = panels[First / kPerLane].words[First % kPerLane * sizeof(T) / 4];
        if constexpr (sizeof(T) == 2) {
            word = round_pair<T>(low, high);
        } else if constexpr (First % 4 == 0) {
            asm volatile(
                ""
                : "=v"(word)); // a conversion keeps the other half, which needs no clearing
            word = __builtin_amdgcn_cvt_pk_fp8_f32(low, high, word, false);
        } else {
            word = __builtin_amdgcn_cvt_pk_fp8_f32(low, high, word, true);
        }
        settle(word);
    }

    template <int First>
    CK_TILE_DEVICE void add() {
        float& sum = sums[Scores::row_of(First)];
        const float pair = exact[First] + exact[First + 1];
        sum = First < kPerLane && First % C::Shape::kRun == 0 ? pair : sum + pair;
        settle(sum);
    }
};

} // namespace sparge::attention
