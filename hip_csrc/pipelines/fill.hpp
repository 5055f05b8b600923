// The pooled tiles that stand in for a row's dropped blocks. Each of their keys is a group of keys.
#pragma once

#include "pipelines/mask.hpp"

namespace sparge::attention {

// Scans a row of the map for the pooled tiles that cover a filled block.
template <class C>
class FillIterator {
    using Shape = typename C::Shape;

    static constexpr int kBlockGroups = C::kBlockN / kGroupKeys;
    static constexpr int kTileBlocks = C::kBlockN / kBlockGroups;
    static_assert(kTileBlocks == 32);

public:
    // Lane l holds the bias of column l % kRun of its run, in each panel.
    struct Biases {
        float of_panel[C::kKeyPanels];
        uint32_t filled; // a bit for each block that the tile covers
    };

    // Takes a row of the map, and the biases of its KV head.
    CK_TILE_DEVICE FillIterator(const uint8_t* map, int blocks, const float* biases, int groups)
        : map_(map), blocks_(blocks), groups_(groups), biases_(biases) {}

    CK_TILE_DEVICE bool started() const { return tile_ >= 0; }

    // The number of a pooled tile, the same in every lane, or -1 at the end.
    CK_TILE_DEVICE int next() {
        while (++tile_ * kTileBlocks < blocks_) {
            if (tile_ % 2 == 0) {
                const int kind = load_lane_byte(map_, tile_ * kTileBlocks, blocks_);
                filled_ = __builtin_amdgcn_ballot_w64(kind == kFilled);
            } else {
                filled_ >>= kTileBlocks;
            }
            if (uint32_t(filled_) != 0) {
                return tile_;
            }
        }
        return -1;
    }

    // Of the tile that `next` last gave.
    CK_TILE_DEVICE uint32_t filled() const { return filled_; }

    // Adds each group's bias to its scores, and hides the groups that the row does not fill in.
    // Their keys may be huge, so their scores are replaced.
    CK_TILE_DEVICE void add_fill_bias(TileScores<C>& scores, const Biases& biases) const {
        const uint32_t own = biases.filled >> Shape::first_column(fresh_thread()) / kBlockGroups;
        ck::static_for<0, C::kKeyPanels * Shape::kRun, 1>{}([&](auto place) {
            constexpr int kNumber = place / Shape::kRun, kColumn = place % Shape::kRun;
            constexpr int kBlock = (kNumber * kPanel + kColumn) / kBlockGroups;
            constexpr int kBroadcast = 0x150 + kColumn; // from that lane, to its row of 16 lanes
            const float bias = ck::bit_cast<float>(__builtin_amdgcn_update_dpp(
                0, ck::bit_cast<int32_t>(biases.of_panel[kNumber]), kBroadcast, 0xf, 0xf, true));
            auto& panel = scores.panels[kNumber];
#pragma unroll
            for (int i = kColumn; i < kPerLane; i += Shape::kRun) {
                panel.set(i, select_by_bit(own, kBlock, panel[i] + bias, -INFINITY));
            }
        });
    }

    CK_TILE_DEVICE Biases biases(int tile, uint32_t filled) const {
        const uint32_t thread = fresh_thread();
        const auto buffer = ck::make_buffer_view<ck::address_space_enum::global>(biases_, groups_);
        Biases result{.filled = filled};
#pragma unroll
        for (int number = 0; number < C::kKeyPanels; ++number) {
            const int group = tile * C::kBlockN + number * kPanel + Shape::first_column(thread) +
                              thread % Shape::kRun;
            const float bias = buffer.template get<float>(group, 0, true)[0];
            result.of_panel[number] = group < groups_ ? bias : -INFINITY;
        }
        return result;
    }

private:
    const uint8_t* map_;
    int blocks_;
    int groups_;
    const float* biases_;
    int tile_ = -1;
    uint64_t filled_ = 0; // a bit for each block, from the tile's first on
};

} // namespace sparge::attention
