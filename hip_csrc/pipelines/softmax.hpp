// The online softmax, in log2 units.
#pragma once

#include <cfloat>

#include "pipelines/tile_scores.hpp"

namespace sparge::attention {

// Weights are relative to a reference score of their row. In 16 bits it need not be the row's
// maximum: it stays until a score is far above it, so most tiles rescale nothing, and their first
// weights can be computed before their maximum is known.
template <class C>
class OnlineSoftmax {
    using Shape = typename C::Shape;
    using PerRow = typename Shape::PerRow;
    using Output = OutputPanels<C>;

public:
    CK_TILE_DEVICE OnlineSoftmax() {
#pragma unroll
        for (int row = 0; row < Shape::kRows; ++row) {
            reference_[row] = origin_[row] = kNoKey;
            limit_[row] = -INFINITY;
        }
    }

    // The score that gets weight 1.
    CK_TILE_DEVICE const PerRow& origin() const { return C::kFp8 ? origin_ : reference_; }

    // Whether the tile's weights cannot come straight from its products.
    CK_TILE_DEVICE bool exceeds(const TileScores<C>& scores) const {
        bool exceeds = false;
#pragma unroll
        for (int row = 0; row < Shape::kRows; ++row) {
            exceeds |= exceeds_at(row, scores.lane_max(row));
        }
        return any_lane(exceeds);
    }

    // The others must round as if the wave had not taken the long way for their neighbours.
    CK_TILE_DEVICE bool row_exceeds(const TileScores<C>& scores, int row) const {
        return exceeds_at(row, Shape::across_row(scores.lane_max(row), Larger{}));
    }

    // Records whether this lane has a key to see, since scores of -inf look like hidden ones. The
    // mark is a reference below every real score, and so takes no register.
    CK_TILE_DEVICE void note_keys(int row, bool any) {
        reference_[row] = __builtin_fmaxf(reference_[row], any ? kNoFiniteScore : kNoKey);
    }

    // Moves the row sum and the output to an origin that suits the tile.
    CK_TILE_DEVICE void rescale(const TileScores<C>& scores, Output& output) {
        PerRow factor;
#pragma unroll
        for (int row = 0; row < Shape::kRows; ++row) {
            const float before = origin()[row];
            const float tile_max = Shape::across_row(scores.lane_max(row), Larger{});
            if (C::kFp8 || exceeds_at(row, tile_max)) {
                reference_[row] = __builtin_fmaxf(reference_[row], tile_max);
            }
            const float reference = reference_[row];
            if constexpr (C::kFp8) {
                // fp8 has so little range that a faint tile would round to zeros, so each tile's
                // own largest weight is made 2^7, or 1 if that cannot be done exactly enough.
                const float own = __builtin_fmaxf(tile_max, reference - kDeepestOrigin);
                origin_[row] = __builtin_fabsf(own) < kHuge ? own - 7 : own;
            } else {
                // Near a huge reference, every tile exceeds it.
                limit_[row] = reference + (kSlack - __builtin_fabsf(reference) * (kSlack / kHuge));
            }
            factor[row] = __builtin_amdgcn_exp2f(before - origin()[row]);
            row_sum_[row] *= factor[row];
        }
        multiply(output, factor);
    }

    CK_TILE_DEVICE void add(const TileWeights<C>& weights) {
#pragma unroll
        for (int row = 0; row < Shape::kRows; ++row) {
            row_sum_[row] += weights.sums[row];
        }
    }

    // Normalises the output and gives lse. A row that saw no key gives zeros and -inf. One that
    // saw a score of NaN or +inf, or only scores of -inf, gives NaN for both.
    CK_TILE_DEVICE void finish(Output& output, PerRow& lse) const {
        PerRow factor;
        bool empty[Shape::kRows], any_empty = false;
#pragma unroll
        for (int row = 0; row < Shape::kRows; ++row) {
            empty[row] = Shape::across_row(reference_[row], Larger{}) == kNoKey;
            const float total = Shape::across_row(row_sum_[row], std::plus<float>{});
            const float sum = total == 0 && !empty[row] ? NAN : total;
            factor[row] = __builtin_amdgcn_rcpf(sum);
            lse[row] = (origin()[row] + __builtin_amdgcn_logf(sum)) * float(M_LN2);
            any_empty |= empty[row];
        }
        multiply(output, factor);
        if (__builtin_expect(any_lane(any_empty), 0)) {
            keep_order();
#pragma unroll
            for (auto& panel : output) {
                // A select, not a product: the values that the row's neighbours see may be NaN.
                panel.update([&](float x, int i) { return empty[i / Shape::kRun] ? 0 : x; });
            }
        }
    }

private:
    // Both are finite, so that a row with no score yet forms no inf - inf.
    static constexpr float kNoKey = -FLT_MAX;
    static constexpr float kNoFiniteScore = -FLT_MAX * (1 - FLT_EPSILON);
    static constexpr float kSlack = 8; // how far a score may lie above the reference
    // Below the row's maximum. It keeps the sums in range.
    static constexpr float kDeepestOrigin = 32;
    static constexpr float kHuge = 0x1p22f; // from here on, rounding a score loses 1/4 or more

    CK_TILE_DEVICE bool exceeds_at(int row, float score) const {
        return C::kFp8 ? !(__builtin_fabsf(score) < kHuge) : !(score <= limit_[row]);
    }

    static CK_TILE_DEVICE void multiply(Output& output, const PerRow& factor) {
#pragma unroll
        for (auto& panel : output) {
            panel.update([&](float x, int i) { return x * factor[i / Shape::kRun]; });
        }
    }

    PerRow reference_;
    PerRow limit_;        // 16 bits only: the highest score that needs no rescaling
    PerRow origin_;       // fp8 only, where the reference is the row's maximum
    PerRow row_sum_ = {}; // this lane's part
};

} // namespace sparge::attention
