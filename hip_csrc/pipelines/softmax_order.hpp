// Which part of a tile's softmax goes behind which MFMA.
#pragma once

#include "pipelines/tile_scores.hpp"

namespace sparge::attention {

// The weights of elements Begin .. End - 1, in beats that each fit behind an MFMA. Half 0 of a beat
// is an exponential, and half 1 three instructions on other elements, so that none has to wait.
template <class C, int Begin, int End>
class WeightRun {
    using Scores = TileScores<C>;
    using Weights = TileWeights<C>;
    using PerRow = typename Scores::PerRow;

public:
    static constexpr int kBeats = End > Begin ? End - Begin + 3 : 0;

    // How many beats it takes until the weights before `element` are rounded.
    static constexpr int beats_until(int element) { return element - Begin + 2; }

    // Those of the beats that `Beats`, a Spread, puts behind a step.
    template <class Beats, int Step, int Half>
    static CK_TILE_DEVICE void beats(Weights& weights, const Scores& scores, const PerRow& origin) {
        constexpr int kFirst = 2 * Beats::done_before(Step),
                      kEnd = 2 * Beats::done_before(Step + 1);
        if constexpr (kFirst < kEnd) {
            halves<kFirst + Half, Half == 0 ? kFirst + 1 : kEnd>(weights, scores, origin);
        }
    }

    static CK_TILE_DEVICE void all(Weights& weights, const Scores& scores, const PerRow& origin) {
        halves<0, 2 * kBeats>(weights, scores, origin);
    }

private:
    static constexpr bool holds(int element) { return Begin <= element && element < End; }

    template <int First, int Last>
    static CK_TILE_DEVICE void halves(Weights& weights, const Scores& scores,
                                      const PerRow& origin) {
        ck::static_for<First, Last, 1>{}([&](auto i) {
            constexpr int kAt = Begin + i / 2;
            if constexpr (i % 2 == 0) {
                if constexpr (holds(kAt - 1)) {
                    weights.exact[kAt - 1] = __builtin_amdgcn_exp2f(weights.exact[kAt - 1]);
                }
            } else {
                if constexpr (holds(kAt)) {
                    constexpr int kRow = Scores::row_of(kAt);
                    weights.exact[kAt] =
                        __builtin_fmaf(scores[kAt], scores.factor[kRow], -origin[kRow]);
                    settle(weights.exact[kAt]);
                }
                if constexpr (kAt % 2 == 1 && holds(kAt - 3)) {
                    weights.template round<kAt - 3>();
                } else if constexpr (kAt % 2 == 0 && holds(kAt - 4)) {
                    weights.template add<kAt - 4>();
                }
            }
        });
    }
};

// Behind the `Steps` of Q K^T go the scores of all panels but the last, and the `Early` weights.
template <class C, int Steps, int Early>
struct ScoreOrder {
    static constexpr int kPanelSteps = Steps / C::kKeyPanels;
    static constexpr int kLatency = 2; // steps until an MFMA's result can be read with no wait
    static constexpr int kFirst = kPanelSteps + kLatency;

    using Beats = Spread<WeightRun<C, 0, Early>::kBeats, kFirst, Steps>;
    using Pairs = Spread<(C::kKeyPanels - 1) * kPerLane / 2, kFirst, Steps + kLatency>;

    // The scores that have been taken over before a step.
    static constexpr int admitted(int step) {
        const int weighed = ck::min(Beats::done_before(step), Early);
        return 2 * ck::max(Pairs::done_before(step), (weighed + 1) / 2);
    }

    static constexpr bool reads_only_finished_panels() {
        for (int step = 0; step < Steps; ++step) {
            if (admitted(step + 1) > (step + 1) / kPanelSteps * kPerLane) {
                return false;
            }
        }
        return true;
    }
    static_assert(reads_only_finished_panels());
};

// Behind the `Steps` of P V go the other weights.
template <class C, int Steps, int Early>
struct ValueOrder {
    static constexpr int kPanelSteps = Steps / C::kKeyPanels;

    using Run = WeightRun<C, Early, TileScores<C>::kElements>;
    using Beats = Spread<Run::kBeats, 0, Steps - kPanelSteps - 1>;

    static constexpr bool has_each_panel_in_time() {
        for (int panel = Early / kPerLane; panel < C::kKeyPanels; ++panel) {
            if (Beats::done_before(panel * kPanelSteps) <
                Run::beats_until((panel + 1) * kPerLane)) {
                return false;
            }
        }
        return true;
    }
    static_assert(has_each_panel_in_time());
};

} // namespace sparge::attention
