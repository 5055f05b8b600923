// From a slab's two products to its weights P and to dS = P (dP - delta), in pieces that fit behind
// the MFMAs. dS lacks the call's scale, which the finished dQ and dK take.
#pragma once

#include "pipelines/backward/timetable.hpp"
#include "pipelines/tile_cap.hpp"
#include "pipelines/tile_scores.hpp"

namespace sparge::attention::backward {

template <class C>
class ScoreGradients {
    using T = typename C::Element;

public:
    Panel<float, typename C::Shape> scores[C::kKeyPanels], d_weights;
    PackedPanel<T> weights, d_scores;

    // The own query's, or else on gfx942 in each row of 16 lanes those of its run of queries.
    Terms terms;

    CK_TILE_DEVICE explicit ScoreGradients(const BackwardArgs& args)
        : scale_(args.exponent_scale), softcap_(args.softcap) {}

    // On gfx950, `slab` has the terms of the other side's queries.
    template <int Step, class Source>
    CK_TILE_DEVICE void work(const Source& slab) {
        if constexpr (kGfx950) {
            fetch_terms<Step>(slab);
        }
        constexpr int kBegin = kTimetable.done_before(Step),
                      kEnd = kTimetable.done_before(Step + 1);
        if constexpr (kBegin < kEnd) {
            const auto pieces = [&] {
                ck::static_for<kBegin, kEnd, 1>{}([&](auto number) {
                    run<kTimetable.pieces[number].task, kTimetable.pieces[number].cell>(slab);
                    keep_order();
                });
            };
            kGfx950 || kEnd - kBegin > 4 ? giving_way(pieces) : pieces();
        }
    }

private:
    static constexpr Timetable<C> kTimetable;

    // The sums of dP start from the negated deltas. Shifts are read just ahead of their use.
    template <int Step, class Source>
    CK_TILE_DEVICE void fetch_terms(const Source& slab) {
        if constexpr (C::kByKey) {
            constexpr int kFirst = C::kLean ? C::kDWeights - 1 : 0;
            constexpr int kEnd = C::kLean ? C::kDWeights : C::kDWeights - 2;
            Spread<kPerLane / 4, kFirst, kEnd>::template at<Step>([&](auto quad) {
                const ck::fp32x4_t deltas = slab.read_terms(1, 4 * quad);
                ck::static_for<0, 4, 1>{}(
                    [&](auto i) { d_weights.set(4 * quad + i, deltas[i()]); });
            });
            if constexpr (Step == C::kDWeights - 4) {
                shifts_[0] = slab.read_terms(0, 0);
            }
        } else if constexpr (Step == C::kDWeights - 1) {
            d_weights.update([&](float, int) { return terms[1]; });
        }
    }

    template <Task What, int Cell, class Source>
    CK_TILE_DEVICE void run(const Source& slab) {
        if constexpr (What == Task::exponent) {
            cap_.template apply<Cell, Cell + 1>(scores);
            const float score = scores[0][Cell];
            if constexpr (C::kCapped) {
                settle(sloped_[Cell] = cap_slope(score, softcap_));
            }
            settle(exact_[Cell] = __builtin_fmaf(score, scale_, term<Cell>(0)));
            if constexpr (kGfx950 && C::kByKey && Cell % 4 == 2 && Cell + 2 < kPerLane) {
                shifts_[Cell / 4 + 1] = slab.read_terms(0, Cell + 2);
            }
        } else if constexpr (What == Task::power) {
            // Only rounding makes an exponent positive, but for huge scores that is enough to
            // overflow. Unlike a minimum, this keeps a NaN, and it takes no instruction.
            settle(exact_[Cell] = __builtin_amdgcn_exp2f(-__builtin_fabsf(exact_[Cell])));
            settle(sloped_[Cell] = C::kCapped ? sloped_[Cell] * exact_[Cell] : exact_[Cell]);
        } else if constexpr (What == Task::round_weights) {
            round<Cell>(exact_, weights);
            if constexpr (C::kLeanest) {
                round<Cell>(sloped_, d_scores);
            }
        } else if constexpr (What == Task::gradient) {
            const float factor =
                C::kLean ? widened<Cell>(C::kCapped ? d_scores : weights) : sloped_[Cell];
            const float centred = kGfx950 ? d_weights[Cell] : d_weights[Cell] - term<Cell>(1);
            settle(sloped_[Cell] = factor * centred);
        } else {
            round<Cell>(sloped_, d_scores);
        }
    }

    // The word is opaque, or the compiler would also keep its halves apart for `widened`.
    template <int Cell>
    static CK_TILE_DEVICE void round(const float (&cells)[kPerLane], PackedPanel<T>& panel) {
        int32_t word = round_pair<T>(cells[Cell], cells[Cell + 1]);
        asm volatile("" : "+v"(word));
        panel.words[Cell / 2] = word;
    }

    template <int Cell>
    static CK_TILE_DEVICE float widened(const PackedPanel<T>& panel) {
        const uint32_t word = panel.words[Cell / 2];
        if constexpr (std::is_same_v<T, ck::fp16_t>) {
            return ck::bit_cast<ck::fp16x2_t>(word)[Cell % 2];
        }
        return ck::bit_cast<float>(Cell % 2 ? word & 0xffff'0000 : word << 16);
    }

    template <int Cell>
    CK_TILE_DEVICE float term(int which) const {
        if constexpr (C::kByKey && kGfx950) {
            return shifts_[Cell / 4][Cell % 4];
        } else if constexpr (C::kByKey) {
            constexpr int kRowBroadcast = 0x150 + Cell; // DPP's row_newbcast
            const float held = terms[which];
            return ck::bit_cast<float>(
                __builtin_amdgcn_mov_dpp(ck::bit_cast<int32_t>(held), kRowBroadcast, 15, 15, true));
        }
        return terms[which];
    }

    const float scale_;
    const Softcap softcap_;
    TileCap<C> cap_{softcap_};
    ck::fp32x4_t shifts_[kPerLane / 4];
    float exact_[kPerLane];  // the exponent, and then the weight
    float sloped_[kPerLane]; // the weight times the cap's slope, and then dS
};

} // namespace sparge::attention::backward
