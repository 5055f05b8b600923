// A BlockLut's lists, and the cells that a masked entry keeps, in no particular layout of lanes.
//
// All is seen from the list's owner: `own` is a query and `other` a key in the forward pass, and
// the reverse in a list of `kv_to_q`. Both are positions in their sequences.
#pragma once

#include "pattern_args.hpp"
#include "pipelines/rows.hpp"

namespace sparge::attention {

// The others first .. end - 1, which may be none.
struct Span {
    int first;
    int end;

    CK_TILE_DEVICE Span operator&(Span other) const {
        return {ck::max(first, other.first), ck::min(end, other.end)};
    }

    // Bit i says whether it holds `start + i`, for i below Count. Higher bits are 0.
    template <int Count>
    CK_TILE_DEVICE uint32_t bits(int start) const {
        using Word = std::conditional_t<(Count < 32), uint32_t, uint64_t>;
        const auto before = [&](int limit) {
            return uint32_t(Word{1} << ck::clamp(limit - start, 0, Count)) - 1;
        };
        return before(end) & ~before(first);
    }
};

// What a box keeps of one owner's row.
CK_TILE_DEVICE Span span_of(const Box& box, int own) {
    const bool inside = own >= box.own_start && own < box.own_stop;
    return Span{box.other_start, inside ? box.other_stop : 0} &
           Span{own + box.min_offset, own + box.max_offset + 1};
}

// The same box in every lane.
CK_TILE_DEVICE Box load_box(const Box* box) {
    return {load_uniform(&box->own_start),   load_uniform(&box->own_stop),
            load_uniform(&box->other_start), load_uniform(&box->other_stop),
            load_uniform(&box->min_offset),  load_uniform(&box->max_offset)};
}

// What bitmask `id` of tiles of Own x Other keeps of one owner's row: bit `other % 32` of word
// `other % Other / 32`. Only `own` may differ between lanes.
template <int Own, int Other>
CK_TILE_DEVICE Words<Other / 32> load_bitmask_row(const uint32_t* bitmasks, int id, uint32_t own) {
    constexpr int kPitch = Other / 8, kBytes = Own * kPitch;
    const Rows rows{(char*)bitmasks + int64_t{id} * kBytes, kPitch, kBytes};
    return rows.load<Other / 32>(own % Own * kPitch);
}

// One owner's list. Everything about it is the same in all lanes.
struct LutList {
    int64_t start; // in `indices` and in `mask_ids`
    int full;      // entries
    int count;     // of the full and the masked ones

    CK_TILE_DEVICE LutList(const ListEnds* ends, int64_t start_)
        : start(start_), full(load_uniform(&ends->full)), count(load_uniform(&ends->masked)) {}

    CK_TILE_DEVICE LutList(const BlockLut& lut, int batch, int head, int owner)
        : LutList(lut.counts + lut.list(batch, head, owner), 0) {
        const int64_t list = lut.list(batch, head, owner);
        start = lut.starts ? load_uniform(lut.starts + list) : list * lut.width;
    }
};

} // namespace sparge::attention
