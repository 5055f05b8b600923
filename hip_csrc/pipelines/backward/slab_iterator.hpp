// The slabs of the other side that a tile meets, in the order of its list.
#pragma once

#include "pipelines/backward/own_tile.hpp"
#include "pipelines/element_mask.hpp"

namespace sparge::attention::backward {

// All of it is the same in every lane.
struct Slab {
    int number;       // in its sequence; -1 from the end of the list on
    int masked_entry; // its place in the list of this wave's block, or -1 if it is full
    uint32_t members; // of an entry of a merged list
};

// A fused tile walks its merged list, and each wave keeps its place in its own block's list.
template <class C>
class SlabIterator {
public:
    CK_TILE_DEVICE SlabIterator(const BackwardArgs& args, const OwnTile<C>& tile, int head)
        : own_(args.lut, tile.batch, head, own_block(args, tile)),
          list_(C::kFused ? LutList(args.merged, tile.batch, head, tile.number) : own_),
          own_member_(tile.wave / (kChunk / kPanel) * 2),
          whole_slabs_(uint32_t(args.other.length) / kSlab), next_masked_(own_.full) {}

    CK_TILE_DEVICE Slab next(Slab slab = {}) {
        if (__builtin_expect(slab.number + 1 < stop_, 1)) {
            return {slab.number + 1, slab.masked_entry, slab.members};
        }
        if (++entry_ >= list_.count) {
            return {-1, -1, 0};
        }
        const BackwardArgs& args = fresh_args();
        const BlockLut& lut = C::kFused ? args.merged : args.lut;
        const uint32_t word = load_uniform(lut.indices + list_.start + entry_);
        const int slabs = uint32_t(args.other.block) / kSlab;
        const int number = (C::kFused ? word >> kMemberBits : word) * slabs;
        stop_ = ck::min(number + slabs, int(uint32_t(args.other.length - 1) / kSlab + 1));
        if constexpr (C::kFused) {
            const int masked = word >> own_member_ >> 1 & 1;
            next_masked_ += masked;
            return {number, masked ? next_masked_ - 1 : -1, word};
        }
        return {number, entry_ >= own_.full ? entry_ : -1, 0};
    }

    // Whether this wave's block lists the slab.
    CK_TILE_DEVICE bool listed(Slab slab) const { return slab.members >> own_member_ & 3; }

    // Rows past the end read as zeros, but not if the tokens overlap in memory. So their slab is
    // masked too. The result is 0 or 1.
    CK_TILE_DEVICE int32_t masked(Slab slab) const {
        return uint32_t(~slab.masked_entry | whole_slabs_ - 1 - slab.number) >> 31;
    }

    // The slab's element mask, or a negative number.
    CK_TILE_DEVICE int mask_id(const BackwardArgs& args, Slab slab) const {
        const int32_t* ids = args.lut.mask_ids;
        return ids && slab.masked_entry >= 0 ? load_uniform(ids + own_.start + slab.masked_entry)
                                             : -1;
    }

private:
    static CK_TILE_DEVICE int own_block(const BackwardArgs& args, const OwnTile<C>& tile) {
        const int first = tile.number * C::kTile + tile.wave * kPanel;
        return ck::min(first, args.own.length - 1) >> __builtin_ctz(args.own.block);
    }

    const LutList own_, list_;
    const uint32_t own_member_; // the first of its chunk's two bits
    const int whole_slabs_;
    int next_masked_;
    int entry_ = -1;
    int stop_ = 0; // the slab after the entry's last
};

} // namespace sparge::attention::backward
