// The row order of a ragged batch, whose rows are the attention kernel's workgroups.
#pragma once

#include "kernels/predict/row_order.hpp"
#include "schedule_args.hpp"

namespace sparge::varlen {

struct RaggedRows {
    using Args = RaggedRowOrderArgs;

    CK_TILE_DEVICE static uint32_t row(const Args&, uint32_t item) { return item; }

    // The tiles that it visits, pooled ones too.
    CK_TILE_DEVICE static uint32_t kept(const Args& sorting, uint32_t row) {
        const VarlenArgs& args = sorting.attention;
        const uint32_t head = row / args.block_count;
        const VarlenBlock block = args.blocks[row % args.block_count];
        if (block.request < 0) {
            return 0;
        }
        const VarlenRequest request = args.requests[block.request];
        const int32_t first = block.q_block * kVarlenBlock;
        const int32_t queries = ck_tile::min(request.seq_q - first, kVarlenBlock);
        const uint32_t visible =
            cdiv(ck_tile::clamp(first + queries + request.max_offset, 0, request.seq_k),
                 kVarlenBlock) -
            ck_tile::max(first + request.min_offset, 0) / kVarlenBlock;
        if (!request.is_long()) {
            const uint32_t group = uint32_t(args.heads_q) / args.heads_k;
            const bool has_rows = head % group * kVarlenBlock < queries * group;
            return has_rows ? visible / block.splits : 0;
        }
        const int64_t list = int64_t{request.first_long_block} * args.heads_q +
                             head * cdiv(request.seq_q, kVarlenBlock) + block.q_block;
        const uint32_t kept = args.tables.counts[list].masked;
        const uint32_t pooled = args.tables.map && kept < visible ? cdiv(visible, kGroupKeys) : 0;
        return (kept + pooled) / block.splits;
    }
};

} // namespace sparge::varlen
