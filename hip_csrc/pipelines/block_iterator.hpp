// The order in which a Q block visits its tiles: the full ones, then the masked ones.
//
// `next()` gives a block number, the same in every lane, or -1 from the end on. `masked()` tells
// whether the block that it last gave needs its elements masked.
#pragma once

#include "pipelines/element_mask.hpp"
#include "pipelines/scheduler.hpp"

namespace sparge::attention {

// VSA: reads a list of block numbers.
template <class C>
class LutIterator {
public:
    CK_TILE_DEVICE LutIterator(const AttentionArgs& args, WorkTile work, int64_t map_row,
                               int blocks_k)
        : LutIterator(args.lut, C::kElementMasks == ElementMasks::none
                                    ? LutList(args.lut.counts + map_row,
                                              map_row * blocks_k) // as the map is laid out
                                    : LutList(args.lut, work.batch, work.head, work.q_block)) {}

    CK_TILE_DEVICE int next() {
        ++position_;
        return position_ < count_ ? load_uniform(list_ + uint32_t(position_)) : -1;
    }

    CK_TILE_DEVICE bool masked() const { return position_ >= full_; }

    // Of that block, if it is masked and the LUT has element masks.
    CK_TILE_DEVICE int mask_id() const { return load_uniform(mask_ids_ + uint32_t(position_)); }

private:
    CK_TILE_DEVICE LutIterator(const BlockLut& lut, LutList list)
        : list_(lut.indices + list.start), mask_ids_(lut.mask_ids + list.start), full_(list.full),
          count_(list.count) {}

    const int32_t* list_;
    const int32_t* mask_ids_;
    int full_;
    int count_;
    int position_ = -1;
};

// Jenga: scans a row of the map, 64 entries at a time, once for each kind of tile. Dropped blocks
// cost nothing but their share of that load, and no length is too long.
class MapIterator {
public:
    CK_TILE_DEVICE MapIterator(const AttentionArgs& args, WorkTile, int64_t map_row, int blocks_k)
        : map_(args.map + map_row * blocks_k), length_(blocks_k), first_masked_(blocks_k) {}

    CK_TILE_DEVICE int next() {
        while (pending_ == 0) {
            if (!scan_next_chunk()) {
                return -1;
            }
        }
        const int block = chunk_ + __builtin_ctzll(pending_);
        pending_ &= pending_ - 1;
        return block;
    }

    CK_TILE_DEVICE bool masked() const { return kind_ == kMasked; }

private:
    CK_TILE_DEVICE bool scan_next_chunk() {
        chunk_ += kWaveSize;
        if (chunk_ >= length_ && kind_ == kFull) {
            kind_ = kMasked;
            chunk_ = first_masked_;
        }
        if (chunk_ >= length_) {
            return false;
        }
        const int entry = load_lane_byte(map_, chunk_, length_);
        pending_ = __builtin_amdgcn_ballot_w64(entry == kind_);
        if (__builtin_amdgcn_ballot_w64(entry == kMasked) != 0) {
            first_masked_ = ck::min(first_masked_, chunk_);
        }
        return true;
    }

    const uint8_t* map_;
    int length_;
    int first_masked_; // the chunk at which the second scan starts
    int kind_ = kFull;
    int chunk_ = -kWaveSize;
    uint64_t pending_ = 0; // blocks of the chunk that are still to be visited
};

template <class C>
using BlockIterator =
    std::conditional_t<C::kTraversal == Traversal::vsa, LutIterator<C>, MapIterator>;

} // namespace sparge::attention
