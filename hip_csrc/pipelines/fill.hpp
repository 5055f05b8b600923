// The pooled tiles that stand in for a row's dropped blocks. Each of their keys is a group of keys.
#pragma once

#include "pipelines/rows.hpp"
#include "pipelines/softmax.hpp"

namespace sparge::attention {

// What a row adds to the scores of a pooled tile: -inf for the groups that it does not fill in.
struct GroupBiases {
    static constexpr float kHidden = -INFINITY;

    float low, high; // lane l holds those of groups l and l + 64

    CK_TILE_DEVICE RealKeys shown() const {
        return {__builtin_amdgcn_ballot_w64(low != kHidden),
                __builtin_amdgcn_ballot_w64(high != kHidden)};
    }

    // The scores of hidden groups still need masking, since those groups may hold anything.
    template <class Panel>
    CK_TILE_DEVICE void add_fill_bias(Panel (&scores)[kKeyPanels]) const {
        const int own = (fresh_lane() & kPanel) / 2;
#pragma unroll
        for (int panel = 0; panel < kKeyPanels; ++panel) {
            Panel biases;
#pragma unroll
            for (int i = 0; i < kPerLane; ++i) {
                biases.get_thread_buffer()[i] =
                    ck::warp_shuffle(panel < 2 ? low : high, own + panel % 2 * kPanel + i);
            }
            __builtin_amdgcn_sched_barrier(0); // there are registers for one panel's biases only
#pragma unroll
            for (int i = 0; i < kPerLane / 2; ++i) {
                const Pair sum = pair_at(scores[panel], i) + pair_at(biases, i);
                scores[panel].get_thread_buffer()[2 * i] = sum.x;
                scores[panel].get_thread_buffer()[2 * i + 1] = sum.y;
            }
            __builtin_amdgcn_sched_barrier(0);
        }
    }
};

// Scans a row of the map for the pooled tiles that cover a filled block.
class FillIterator {
    static constexpr int kBlockGroups = kTileKeys / kGroupKeys;
    static constexpr int kTileBlocks = kTileKeys / kBlockGroups;
    static_assert(kTileBlocks == 32);

public:
    CK_TILE_DEVICE FillIterator(const AttentionArgs& args, int64_t key_head, int64_t map_row,
                                int blocks_k)
        : map_(args.pooled.map + map_row * blocks_k), blocks_(blocks_k),
          groups_(count_groups(args.seq_k)), biases_(args.pooled.biases + key_head * groups_) {}

    CK_TILE_DEVICE bool started() const { return tile_ >= 0; }

    // The number of a pooled tile, the same in every lane, or -1 at the end.
    CK_TILE_DEVICE int next() {
        while (++tile_ * kTileBlocks < blocks_) {
            const int kind = load_lane_byte(map_, tile_ * kTileBlocks, blocks_);
            filled_ = uint32_t(__builtin_amdgcn_ballot_w64(kind == kFilled));
            if (filled_ != 0) {
                return tile_;
            }
        }
        return -1;
    }

    // Of the tile that `next` last gave.
    CK_TILE_DEVICE GroupBiases biases() const {
        const uint32_t lane = fresh_lane();
        return {bias_of(lane), bias_of(lane + kWaveSize)};
    }

private:
    CK_TILE_DEVICE float bias_of(uint32_t in_tile) const {
        const int group = tile_ * kTileKeys + in_tile;
        const auto buffer = ck::make_buffer_view<ck::address_space_enum::global>(biases_, groups_);
        const float bias = buffer.get<float>(group, 0, true)[0];
        const bool shown = (filled_ >> in_tile / kBlockGroups & 1) & (group < groups_);
        return shown ? bias : GroupBiases::kHidden;
    }

    const uint8_t* map_;
    int blocks_;
    int groups_;
    const float* biases_;
    int tile_ = -1;
    uint32_t filled_ = 0; // a bit for each block that the tile covers
};

} // namespace sparge::attention
