// The log-sum-exp of each query's scores in one tile.
#pragma once

#include <cfloat>

#include "kernels/predict/wave.hpp"
#include "pipelines/tile_scores.hpp"

namespace sparge::prediction {

// The quick way needs no maximum: the weights are relative to the row's first score in the tile,
// which works unless another is 2^128 times as heavy. So they can go behind the MFMAs of the later
// panels, in beats of an exponential and up to three instructions on other elements.
template <class C, int Steps>
class TileMass {
    using Scores = attention::TileScores<C>;
    using Shape = typename C::Shape;
    static_assert(Shape::kRows == 1);

    static constexpr int kLatency = 2; // steps until an MFMA's or a shuffle's result is there
    static constexpr int kOriginStep = Steps / C::kKeyPanels + kLatency;
    static constexpr int kFirstStep = kOriginStep + kLatency;

    // Before a step. Wide heads have more steps than elements, and some then go without a beat.
    static constexpr int beats_before(int step) {
        constexpr int kPanelSteps = ck_tile::max(Steps / C::kKeyPanels, attention::kPerLane);
        return (step - kFirstStep) * attention::kPerLane / kPanelSteps;
    }

public:
    // What goes behind a step of Q K^T.
    template <int Step, int Half>
    CK_TILE_DEVICE void behind(const Scores& scores) {
        if constexpr (Step == kOriginStep && Half == 1) {
            origin_ = warp_shuffle(scores[0] * scores.factor[0], Shape::row(0));
        } else if constexpr (Step >= kFirstStep && beats_before(Step + 1) > beats_before(Step)) {
            beat<beats_before(Step), Half>(scores);
        }
    }

    // After the last step. NaN where the quick way fails, as it does if a score is not finite.
    CK_TILE_DEVICE float finish(const Scores& scores) {
        static_for<2 * beats_before(Steps), 2 * (Scores::kElements + 2), 1>{}(
            [&](auto i) { beat<i / 2, i % 2>(scores); });
        const float sum = Shape::across_row(fmaf(least_, 0.0f, sum_), Sum{}, threadIdx.x);
        // The origin's own weight is far from 1 only if it is so huge that its rounding matters.
        return sum >= 0.5f && sum < kInfinity ? natural_lse(origin_, sum) : kNan;
    }

    // The long way, for any scores with a factor of 1.
    CK_TILE_DEVICE static float from_maximum(Scores& scores) {
        scores.find_largest();
        const float origin = fmaxf(Shape::across_row(scores.lane_max(0), Max{}), -FLT_MAX);
        float own = 0;
#pragma unroll
        for (index_t i = 0; i < Scores::kElements; ++i) {
            own += __builtin_amdgcn_exp2f(scores[i] - origin);
        }
        return natural_lse(origin, Shape::across_row(own, Sum{}));
    }

private:
    static constexpr bool holds(int element) { return 0 <= element && element < Scores::kElements; }

    CK_TILE_DEVICE static float natural_lse(float origin, float sum) {
        return (origin + __builtin_amdgcn_logf(sum)) * float(M_LN2);
    }

    template <int At, int Half>
    CK_TILE_DEVICE void beat(const Scores& scores) {
        if constexpr (Half == 0 && holds(At - 1)) {
            weights_[At - 1] = __builtin_amdgcn_exp2f(exponents_[At - 1]);
        }
        if constexpr (Half == 1 && holds(At)) {
            exponents_[At] = fmaf(scores[At], scores.factor[0], -origin_);
            attention::settle(exponents_[At]);
            if constexpr (At % 2 == 1) {
                least_ = fminf(fminf(least_, exponents_[At - 1]), exponents_[At]);
                attention::settle(least_);
            }
        }
        if constexpr (Half == 1 && holds(At - 2)) {
            sum_ += weights_[At - 2];
            attention::settle(sum_);
        }
    }

    float origin_;
    float sum_ = -0.0f;
    float least_ = 0.0f; // exponent, since -inf leaves no trace in the sum
    // Only a few of each are live at a time.
    float exponents_[Scores::kElements];
    float weights_[Scores::kElements];
};

} // namespace sparge::prediction
