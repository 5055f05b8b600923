// From a choice of blocks to the two forms that the attention kernels iterate over.
#pragma once

#include "kernels/predict/map_row.hpp"

namespace sparge::prediction {

struct TileCounts {
    index_t visible = 0, kept = 0, full = 0;
};

// Writes a whole row of the map. The whole wave calls chosen(block), in ascending order, for the
// row's visible range and up to 63 blocks beyond it.
template <typename Chosen>
CK_TILE_DEVICE TileCounts write_map(const MapRow& row, uint8_t* map, bool fills, Chosen chosen) {
    const BlockRange visible_range = row.visible_range();
    const BlockRange all{0, row.keys.blocks()};
    all.for_each([&](index_t block) {
        if (all.contains(block) && !visible_range.contains(block)) {
            map[block] = kDropped;
        }
    });
    TileCounts counts;
    visible_range.for_each([&](index_t block) {
        const TileKind kind = row.kind(block);
        const bool visible = kind != kDropped, kept = chosen(block) && visible;
        counts.visible += count_votes(ballot(visible));
        counts.kept += count_votes(ballot(kept));
        counts.full += count_votes(ballot(kept && kind == kFull));
        if (visible_range.contains(block)) {
            map[block] = kept ? kind : fills && visible && row.covers(block) ? kFilled : kDropped;
        }
    });
    return counts;
}

// Compacts a row of the map into the VSA list: its `full` full tiles, then the masked ones.
CK_TILE_DEVICE void write_lut(const uint8_t* map, BlockRange range, index_t full, int32_t* indices,
                              int32_t* counts) {
    index_t next_full = 0;
    index_t next_masked = full;
    range.for_each([&](index_t block) {
        const uint8_t kind = range.contains(block) ? map[block] : kDropped;
        const auto append = [&](bool listed, index_t& next) {
            const uint64_t votes = ballot(listed);
            if (listed) {
                indices[next + votes_before(votes)] = block;
            }
            next += count_votes(votes);
        };
        append(kind == kFull, next_full);
        append(kind == kMasked, next_masked);
    });
    if (lane() == 0) {
        counts[0] = full;
        counts[1] = counts[2] = next_masked;
    }
}

} // namespace sparge::prediction
