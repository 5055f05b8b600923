// What the caller's tables say of one request, and what it takes of the schedule.
#pragma once

#include "kernels/predict/wave.hpp"
#include "schedule_args.hpp"

namespace sparge::varlen {

using namespace ck_tile;

// Requests take their shares in order, so a sum over the earlier ones is where the next begins.
struct Shares {
    int32_t split_entries; // of the table of blocks, which lists these first
    int32_t whole_entries;
    int32_t partials; // tokens
    int32_t slots;
    int32_t long_blocks;

    template <typename Visit>
    CK_TILE_DEVICE void zip(const Shares& other, Visit visit) {
        visit(split_entries, other.split_entries);
        visit(whole_entries, other.whole_entries);
        visit(partials, other.partials);
        visit(slots, other.slots);
        visit(long_blocks, other.long_blocks);
    }

    CK_TILE_DEVICE void add_if(bool adds, const Shares& other) {
        zip(other, [&](int32_t& own, int32_t more) { own += adds ? uint32_t(more) : 0u; });
    }
};

// Any numbers may be in the tables. Until `in_order` and `fits`, the other members mean nothing.
struct Lengths {
    VarlenRequest request; // but for its place among the long ones
    bool in_order;         // its rows lie within Q, and do not end before they start
    bool fits;
    bool is_long;
    int32_t blocks;
    int32_t whole_blocks; // the later ones are split
    int32_t splits;

    CK_TILE_DEVICE Lengths(const ScheduleArgs& args, int32_t number) {
        const int32_t first_query = args.cu_seqlens_q[number];
        const int32_t end_query = args.cu_seqlens_q[number + 1];
        in_order = 0 <= first_query && first_query <= end_query && end_query <= args.tokens;

        const int32_t first_key = args.cu_seqlens_k ? args.cu_seqlens_k[number] : 0;
        const int64_t room =
            args.cu_seqlens_k ? int64_t{args.cu_seqlens_k[number + 1]} - first_key : args.max_seq_k;
        const int64_t keys = args.seqused_k ? args.seqused_k[number] : room;
        const bool inside =
            !args.cu_seqlens_k || (0 <= first_key && first_key + keys <= args.packed_keys);
        fits = in_order && end_query - first_query <= args.max_seq_q && inside && 0 <= keys &&
               keys <= room && keys <= args.max_seq_k;

        const int32_t seq_q = in_order ? end_query - first_query : 0, seq_k = fits ? keys : 0;
        const int32_t diagonal = seq_k - seq_q;
        request = {first_query,
                   seq_q,
                   first_key,
                   seq_k,
                   args.left < 0 ? -seq_q : diagonal - min(args.left, seq_k),
                   args.right < 0 ? seq_k : diagonal + min(args.right, seq_q),
                   /*slot=*/-1,
                   /*first_long_block=*/0};

        blocks = fits ? cdiv(seq_q, kVarlenBlock) : 0;
        is_long = args.long_block_count > 0 && min(blocks, seq_k) > 0 &&
                  args.break_even.is_reached(seq_q, seq_k);
        splits = count_splits(seq_k - request.first_seen_key());
        const int32_t split_rows = splits == 1 ? 0 : is_long ? args.exact_rows : seq_q == 1;
        whole_blocks = split_rows > 0 ? max(seq_q - split_rows, 0) / kVarlenBlock : blocks;
    }

    CK_TILE_DEVICE Shares shares() const {
        const int32_t split_rows =
            blocks > whole_blocks ? request.seq_q - whole_blocks * kVarlenBlock : 0;
        return {splits * (blocks - whole_blocks), whole_blocks, splits * split_rows, is_long,
                is_long ? blocks : 0};
    }
};

} // namespace sparge::varlen
