// Top-k and CDF selection over a row of scores in memory, in O(N) and without a sort.
//
// Both rules keep the best candidates until their weights reach a target: top-k weighs each as 1,
// CDF by its softmax numerator. The weight at or above a score falls as the score rises, so the
// last score kept can be found one bit at a time.
#pragma once

#include "kernels/predict/map_row.hpp"

namespace sparge::prediction {

// The kept candidates are those above `score` and the first `ties` of those equal to it.
struct Cutoff {
    float score;
    index_t ties;

    // The whole wave calls this with the row's scores in ascending order of block.
    CK_TILE_DEVICE bool admits(float candidate) {
        const uint64_t tied = ballot(candidate == score);
        const bool kept = candidate > score || (candidate == score && votes_before(tied) < ties);
        ties -= count_votes(tied);
        return kept;
    }
};

class Selector {
public:
    // Takes over `scores`, striking out the blocks of `range` for which is_candidate is false.
    // From here on a lane touches only its own entries.
    template <typename IsCandidate>
    CK_TILE_DEVICE Selector(float* scores, BlockRange range, IsCandidate is_candidate)
        : scores_(scores), range_(range) {
        range.for_each([&](index_t block) {
            const bool candidate = is_candidate(block);
            candidates_ += count_votes(ballot(candidate));
            if (range.contains(block)) {
                // Clamping also turns NaN into a number, so every candidate has a rank.
                const float score = fminf(fmaxf(scores[block], -kLargest), kLargest);
                scores[block] = candidate ? score : kStruckOut;
                best_ = fmaxf(best_, candidate ? score : kStruckOut);
            }
        });
        best_ = wave_reduce(best_, Max{});
        static_for<0, kResident, 1>{}(
            [&](auto i) { resident_[i] = score(range.begin + i * kWaveSize + lane()); });
    }

    CK_TILE_DEVICE float score(index_t block) const {
        return range_.contains(block) ? scores_[block] : kStruckOut;
    }

    CK_TILE_DEVICE index_t count_above(float bar) const {
        return count_if([&](float score) { return score > bar; });
    }

    CK_TILE_DEVICE Cutoff top_k(index_t count) const {
        if (candidates_ == 0) {
            return {kInfinity, 0};
        }
        const index_t target = clamp(count, 1, candidates_);
        const float last = find_bar(
            target, [&](float bar) { return count_if([&](float score) { return score >= bar; }); });
        return {last, target - count_above(last)};
    }

    // `fraction` is below 1, and `scale` turns a score into a logit.
    CK_TILE_DEVICE Cutoff cdf(float fraction, float scale) const {
        if (candidates_ == 0) {
            return {kInfinity, 0};
        }
        const auto weight = [best = best_, log2_scale = scale * log2e_v<float>](float score) {
            return __builtin_amdgcn_exp2f((score - best) * log2_scale);
        };
        // Adds in the same order every time, so the sum cannot grow when fewer scores are included.
        const auto mass_if = [&](auto included) {
            float sum = 0.0f;
            for_each_score([&](float score) { sum += included(score) ? weight(score) : 0.0f; });
            return wave_reduce(sum, Sum{});
        };
        // The best candidate weighs 1, and is always kept.
        const float target =
            fmaxf(fraction * mass_if([](float score) { return score > kStruckOut; }), 1.0f);
        const float last = find_bar(
            target, [&](float bar) { return mass_if([&](float score) { return score >= bar; }); });
        const float missing = target - mass_if([&](float score) { return score > last; });
        return {last, static_cast<index_t>(fminf(ceilf(missing / weight(last)), candidates_))};
    }

private:
    static constexpr float kStruckOut = -kInfinity;
    static constexpr float kLargest = 1e38f; // differences of scores stay finite
    // Scores per lane that stay in registers: all of a row of up to 256 blocks.
    static constexpr index_t kResident = 4;

    // Floats in ascending order of `rank`, with NaN at both ends.
    CK_TILE_DEVICE static float float_of_rank(uint32_t rank) {
        return bit_cast<float>(rank >> 31 ? rank & 0x7fffffff : ~rank);
    }

    // The highest bar for which passing(bar) reaches the target. A count may stop at a lower one
    // that meets the target exactly, since the same scores pass both.
    template <typename Amount, typename Passing>
    CK_TILE_DEVICE static float find_bar(Amount target, Passing passing) {
        uint32_t rank = 0;
#pragma nounroll
        for (uint32_t bit = 1u << 31; bit != 0; bit >>= 1) {
            const Amount amount = passing(float_of_rank(rank | bit));
            if (amount >= target) {
                rank |= bit;
            }
            if (std::is_integral_v<Amount> && amount == target) {
                break;
            }
        }
        return float_of_rank(rank);
    }

    template <typename Visit>
    CK_TILE_DEVICE void for_each_score(Visit visit) const {
        static_for<0, kResident, 1>{}([&](auto i) { visit(resident_[i]); });
        constexpr index_t kStep = kResident * kWaveSize;
        for (index_t start = range_.begin + kStep; start < range_.end; start += kStep) {
            float loaded[kResident];
            static_for<0, kResident, 1>{}(
                [&](auto i) { loaded[i] = score(start + i * kWaveSize + lane()); });
            static_for<0, kResident, 1>{}([&](auto i) { visit(loaded[i]); });
        }
    }

    template <typename Included>
    CK_TILE_DEVICE index_t count_if(Included included) const {
        index_t count = 0;
        for_each_score([&](float score) { count += count_votes(ballot(included(score))); });
        return count;
    }

    const float* scores_;
    BlockRange range_;
    index_t candidates_ = 0;
    float best_ = kStruckOut;
    float resident_[kResident];
};

} // namespace sparge::prediction
