// The vote on whether a tile is too weak to be worth its exponentials and its product with V.
#pragma once

#include "pipelines/rows.hpp"
#include "pipelines/softmax.hpp"

namespace sparge::attention {

template <class C>
class SkipVote {
public:
    CK_TILE_DEVICE SkipVote(const AttentionArgs& args, int head, int row)
        : threshold_(args.pv_thresholds ? load_uniform(args.pv_thresholds + head)
                                        : args.pv_threshold),
          voters_(__builtin_amdgcn_ballot_w64(row < args.seq_q)) {}

    // `rise` is tile_max - row_max: -inf if the row sees nothing in the tile.
    template <class Panel>
    CK_TILE_DEVICE void cast(float rise, const Panel (&scores)[kKeyPanels]) {
        if constexpr (C::kPvSkip != PvSkip::none) {
            // The maximum passes over NaN. Only a wave that is about to skip pays to look for one.
            needed_ = any_voter(!(rise + threshold_ <= 0)) ||
                      any_voter(__builtin_isnan(lane_sum(scores)));
        }
        if constexpr (C::kPvSkip == PvSkip::block) {
            reinterpret_cast<uint8_t*>(&ballot_box())[ck::get_warp_id()] = needed_;
        }
    }

    // One barrier must lie between `cast` and this, and one between this and the next `cast`.
    CK_TILE_DEVICE bool tile_needed() const {
        if constexpr (C::kPvSkip == PvSkip::block) {
            return ck::amd_wave_read_first_lane(ballot_box()) != 0;
        }
        return needed_;
    }

private:
    using BytePerWave = std::conditional_t<C::kWaves == 4, uint32_t, uint16_t>;
    static_assert(sizeof(BytePerWave) == C::kWaves);

    CK_TILE_DEVICE bool any_voter(bool vote) const {
        return (__builtin_amdgcn_ballot_w64(vote) & voters_) != 0;
    }

    static CK_TILE_DEVICE BytePerWave& ballot_box() {
        __shared__ BytePerWave box;
        return box;
    }

    float threshold_;
    uint64_t voters_; // rows past the end of the sequence have no say
    bool needed_ = true;
};

} // namespace sparge::attention
