// The vote on whether a tile is too weak to be worth its product with V.
#pragma once

#include <cfloat>

#include "pipelines/lds_stage.hpp"
#include "pipelines/rows.hpp"
#include "pipelines/tile_scores.hpp"

namespace sparge::attention {

template <class C>
class SkipVote {
    using Shape = typename C::Shape;

public:
    SkipVote() = default; // for an instance that never skips

    CK_TILE_DEVICE SkipVote(const AttentionArgs& args, int head, int first_query)
        : threshold_(args.pv_thresholds ? load_uniform(args.pv_thresholds + head)
                                        : args.pv_threshold) {
#pragma unroll
        for (int row = 0; row < Shape::kRows; ++row) {
            // Rows past the end of the sequence have no say.
            row_max_[row] = first_query + Shape::row(row) < args.seq_q ? -FLT_MAX : INFINITY;
        }
    }

    // `holds_nan()` is asked only by a wave that is about to skip, since a maximum passes over NaN.
    template <class HoldsNan>
    CK_TILE_DEVICE bool needs(const TileScores<C>& scores, bool pooled, HoldsNan holds_nan) const {
        if constexpr (C::kPvSkip == PvSkip::none) {
            return true;
        }
        bool rises = false;
#pragma unroll
        for (int row = 0; row < Shape::kRows; ++row) {
            rises |= !(scores.lane_max(row) - row_max_[row] + threshold_ <= 0);
        }
        const bool own = __builtin_expect(any_lane(rises), 1) || pooled || any_lane(holds_nan());
        return C::kPvSkip == PvSkip::block ? any_wave(own) : own;
    }

    // A tile that is not skipped goes through these two, with time for LDS to answer in between.
    struct Maxima {
        float of_lane[Shape::kRows][kWaveSize / Shape::kSize];
    };

    static CK_TILE_DEVICE Maxima exchange(const TileScores<C>& scores) {
        Maxima maxima;
#pragma unroll
        for (int row = 0; row < Shape::kRows; ++row) {
            const float own = maxima.of_lane[row][0] = scores.lane_max(row);
#pragma unroll
            for (int other = 1; other < kWaveSize / Shape::kSize; ++other) {
                maxima.of_lane[row][other] =
                    ck::warp_shuffle(own, threadIdx.x ^ other * Shape::kSize);
            }
        }
        return maxima;
    }

    CK_TILE_DEVICE void include(const Maxima& maxima) {
#pragma unroll
        for (int row = 0; row < Shape::kRows; ++row) {
#pragma unroll
            for (float lane_max : maxima.of_lane[row]) {
                row_max_[row] = __builtin_fmaxf(row_max_[row], lane_max);
            }
        }
    }

private:
    // The stages' barriers keep one vote from the next.
    static CK_TILE_DEVICE bool any_wave(bool vote) {
        using BytePerWave =
            std::conditional_t<C::kWaves == 8, uint64_t,
                               std::conditional_t<C::kWaves == 4, uint32_t, uint16_t>>;
        __shared__ BytePerWave ballot_box;
        reinterpret_cast<uint8_t*>(&ballot_box)[ck::get_warp_id()] = vote;
        lds_barrier();
        return __builtin_expect(vote, 1) || any_lane(ballot_box != 0);
    }

    float threshold_;
    typename Shape::PerRow row_max_;
};

} // namespace sparge::attention
