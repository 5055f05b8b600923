// Which entry of a ragged batch's schedule a workgroup takes, and for which query head.
#pragma once

#include <array>

#include "pipelines/rows.hpp"
#include "varlen_args.hpp"

namespace sparge::attention {

struct VarlenWork {
    VarlenBlock block;
    uint32_t head;

    // With no order given, neighbours differ in their KV head, so that each XCD keeps to a few. A
    // group's heads rotate from entry to entry, or the one that does a decode would meet one XCD.
    static CK_TILE_DEVICE VarlenWork schedule(const VarlenArgs& args) {
        uint32_t entry, head;
        if (args.row_order) {
            const uint32_t row = load_uniform(args.row_order + blockIdx.x);
            entry = row % args.block_count;
            head = row / args.block_count;
        } else {
            const uint32_t heads_q = args.heads_q, heads_k = args.heads_k;
            const uint32_t group = heads_q / heads_k, place = blockIdx.x % heads_q;
            entry = blockIdx.x / heads_q;
            head = place % heads_k * group + (place / heads_k + entry) % group;
        }
        return {at_once(args.blocks + entry), head};
    }

    CK_TILE_DEVICE bool is_spare() const { return block.request < 0; }

    CK_TILE_DEVICE VarlenRequest request(const VarlenArgs& args) const {
        return at_once(args.requests + block.request);
    }

    // Within the request.
    CK_TILE_DEVICE int first_query() const { return block.q_block * kVarlenBlock; }

    CK_TILE_DEVICE int queries(const VarlenRequest& request) const {
        return ck::min(request.seq_q - first_query(), kVarlenBlock);
    }

    CK_TILE_DEVICE int first_partial(const VarlenRequest& request, int split) const {
        return block.first_partial + split * queries(request);
    }

private:
    // Left alone, each field is loaded where it is first used, and waited for there.
    template <class Record>
    static CK_TILE_DEVICE Record at_once(const Record* address) {
        const Record record = load_uniform_record(address);
        for (int32_t word : __builtin_bit_cast(std::array<int32_t, sizeof(Record) / 4>, record)) {
            asm volatile("" : : "s"(word));
        }
        return record;
    }
};

} // namespace sparge::attention
