// The online softmax. It takes scores in log2 units, and need not know what kind of tile gave them.
#pragma once

#include <cfloat>

#include "ck_tile/ops/reduce/block/block_reduce.hpp"
#include "pipelines/lds_stage.hpp"

namespace sparge::attention {

// gfx942 adds or multiplies two floats in one instruction.
using Pair = ck::fp32x2_t;

template <class Panel>
CK_TILE_DEVICE Pair pair_at(const Panel& panel, int i) {
    return {panel.get_thread_buffer()[2 * i], panel.get_thread_buffer()[2 * i + 1]};
}

template <class Panel, int N>
CK_TILE_DEVICE void multiply(Panel (&panels)[N], float factor) {
    // Fused with the later subtraction of the maximum, the product would keep the maximum's
    // rounding error, which for huge scores is enough to overflow the exponential.
#pragma clang fp contract(off)
#pragma unroll
    for (Panel& panel : panels) {
#pragma unroll
        for (int i = 0; i < kPerLane / 2; ++i) {
            const Pair product = pair_at(panel, i) * factor;
            panel.get_thread_buffer()[2 * i] = product.x;
            panel.get_thread_buffer()[2 * i + 1] = product.y;
        }
    }
}

// The sum of this lane's scores. Unlike their maximum, it shows a NaN among them.
template <class Panel>
CK_TILE_DEVICE float lane_sum(const Panel (&scores)[kKeyPanels]) {
    Pair sums[2] = {pair_at(scores[0], 0), pair_at(scores[0], 1)};
#pragma unroll
    for (int i = 2; i < kKeyPanels * kPerLane / 2; ++i) {
        sums[i % 2] += pair_at(scores[i / (kPerLane / 2)], i % (kPerLane / 2));
    }
    const Pair sum = sums[0] + sums[1];
    return sum.x + sum.y;
}

// Whether either of the two lanes that share this lane's row says so.
CK_TILE_DEVICE bool any_in_row(bool vote) {
    const uint64_t votes = __builtin_amdgcn_ballot_w64(vote);
    return uint32_t(votes | votes >> kPanel) >> threadIdx.x % kPanel & 1;
}

// Rounds four weights to nearest. They are never negative and never overflow the narrow type.
template <class T>
CK_TILE_DEVICE auto round_weights(Pair low, Pair high) {
    if constexpr (std::is_same_v<T, ck::fp16_t>) {
        // Only a product can be rounded straight into either half of a register, with no packing
        // step. The empty assembly keeps the compiler from dropping the factor.
        float one = 1;
        asm("" : "+s"(one));
        return ck::fp16x4_t{T(low.x * one), T(low.y * one), T(high.x * one), T(high.y * one)};
    } else if constexpr (std::is_same_v<T, ck::bf16_t>) {
        // gfx942 has no such conversion: add half a unit to both floats at once, keep the top bits.
        const auto pack = [](Pair pair) {
            const uint64_t bits = ck::bit_cast<uint64_t>(pair) + 0x0000'8000'0000'8000;
            return __builtin_amdgcn_perm(bits >> 32, bits, 0x07060302);
        };
        return ck::uint32x2_t{pack(low), pack(high)};
    } else {
        // Each conversion keeps the other half of a register; reusing `low` saves clearing one.
        const int half =
            __builtin_amdgcn_cvt_pk_fp8_f32(low.x, low.y, ck::bit_cast<int>(float{low.x}), false);
        return __builtin_amdgcn_cvt_pk_fp8_f32(high.x, high.y, half, true);
    }
}

// The state of one query row per lane.
template <class C>
class OnlineSoftmax {
    using Gemm = PanelGemm<typename C::PvElement, C::kWaves>;

public:
    using Panel = typename Gemm::C;
    using Weights = typename Gemm::A;

    static CK_TILE_DEVICE float tile_max(const Panel (&scores)[kKeyPanels]) {
        const auto larger = [](float a, float b) { return __builtin_fmaxf(a, b); };
        PerRow result = per_row(scores[0].get_thread_buffer()[0]); // NaN if all are NaN
#pragma unroll
        for (const Panel& panel : scores) {
            ck::block_tile_reduce(result, panel, ck::sequence<1>{}, larger);
        }
        ck::block_tile_reduce_xor_sync(result, larger);
        return result.get_thread_buffer()[0];
    }

    // The lse of a single tile. The weights and the output go unused, and so cost nothing.
    static CK_TILE_DEVICE float log_sum_exp(const Panel (&scores)[kKeyPanels]) {
        OnlineSoftmax softmax;
        Panel output[C::kChannelPanels] = {};
        softmax.rescale(tile_max(scores), output);
#pragma unroll
        for (const Panel& panel : scores) {
            Weights weights;
            softmax.exp_scores(panel, weights);
        }
        return softmax.lse_of(softmax.row_sum());
    }

    CK_TILE_DEVICE float row_max() const { return row_max_; }

    // Records whether this lane has a key to see, since scores of -inf look like hidden ones. The
    // mark is a maximum below every real score, and so takes no register.
    CK_TILE_DEVICE void note_keys(bool any) {
        row_max_ = __builtin_fmaxf(row_max_, any ? kNoFiniteScore : kNoKey);
    }

    // Moves the row sum and the output to the scale of a tile whose largest score is `tile_max`.
    CK_TILE_DEVICE void rescale(float tile_max, Panel (&output)[C::kChannelPanels]) {
        const float before = origin();
        row_max_ = __builtin_fmaxf(row_max_, tile_max);
        if constexpr (C::kFp8) {
            reference_ = __builtin_fmaxf(tile_max, row_max_ - kDeepestReference);
        }
        const float factor = __builtin_amdgcn_exp2f(before - origin());
        row_sum_[0] *= factor;
        row_sum_[1] *= factor;
        multiply(output, factor);
    }

    // Turns scores into weights, and adds them to the row sum. `rescale` must have seen their tile.
    CK_TILE_DEVICE void exp_scores(const Panel& scores, Weights& weights) {
        // In phases, because a packed operation that feeds the very next one costs a wait state.
        Pair pairs[kPerLane / 2];
#pragma unroll
        for (int i = 0; i < kPerLane / 2; ++i) {
            pairs[i] = pair_at(scores, i) - origin();
        }
        __builtin_amdgcn_sched_barrier(0);
#pragma unroll
        for (Pair& pair : pairs) {
            pair = {__builtin_amdgcn_exp2f(pair.x), __builtin_amdgcn_exp2f(pair.y)};
        }
        __builtin_amdgcn_sched_barrier(0);
#pragma unroll
        for (int i = 0; i < kPerLane / 4; ++i) {
            row_sum_[0] += pairs[2 * i];
            row_sum_[1] += pairs[2 * i + 1];
            const auto four = round_weights<typename C::PvElement>(pairs[2 * i], pairs[2 * i + 1]);
            __builtin_memcpy(&weights.get_thread_buffer()[4 * i], &four, sizeof(four));
        }
    }

    // Normalises the output and returns lse. A row that saw no key gives zeros and -inf. One that
    // saw a score of NaN or +inf, or only scores of -inf, gives NaN for both.
    CK_TILE_DEVICE float finish(Panel (&output)[C::kChannelPanels]) const {
        const bool empty = !any_in_row(row_max_ != kNoKey);
        const float total = row_sum();
        const float sum = total == 0 && !empty ? NAN : total;
        multiply(output, __builtin_amdgcn_rcpf(sum));
#pragma unroll
        for (Panel& panel : output) {
            // A select, not a product: the values that the row's neighbours see may be NaN.
            ck::tile_elementwise_inout([&](float& x) { x = empty ? 0 : x; }, panel);
        }
        return lse_of(sum);
    }

private:
    // Both are finite, so that a row with no score yet forms no inf - inf.
    static constexpr float kNoKey = -FLT_MAX;
    static constexpr float kNoFiniteScore = -FLT_MAX * (1 - FLT_EPSILON);
    // In log2 units below the row's maximum. It keeps the sums in range.
    static constexpr float kDeepestReference = 32;

    using PerRow =
        decltype(ck::block_tile_reduce<float>(Panel{}, ck::sequence<1>{}, std::plus<float>{}, 0.f));

    static CK_TILE_DEVICE PerRow per_row(float value) {
        PerRow result;
        result.get_thread_buffer()[0] = value;
        return result;
    }

    CK_TILE_DEVICE float row_sum() const {
        const Pair partial = row_sum_[0] + row_sum_[1];
        PerRow reduced = per_row(partial.x + partial.y);
        ck::block_tile_reduce_xor_sync(reduced, [](float a, float b) { return a + b; });
        return reduced.get_thread_buffer()[0];
    }

    CK_TILE_DEVICE float lse_of(float sum) const {
        return (origin() + __builtin_amdgcn_logf(sum)) * float(M_LN2);
    }

    // The score that gets weight 1. fp8 has so little range that a faint tile would round to zeros,
    // so each tile's own largest weight is made 2^7, or 1 if its score is too large for that to be
    // exact enough to stay below 240.
    CK_TILE_DEVICE float origin() const {
        if constexpr (C::kFp8) {
            return __builtin_fabsf(reference_) < 0x1p22f ? reference_ - 7 : reference_;
        }
        return row_max_;
    }

    float row_max_ = kNoKey;
    float reference_ = kNoKey; // fp8 only: the last tile's maximum
    Pair row_sum_[2] = {};     // this lane's part
};

} // namespace sparge::attention
