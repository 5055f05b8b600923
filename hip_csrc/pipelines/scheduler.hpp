// Which Q block a workgroup computes. The GPU deals workgroups round-robin to its chiplets (XCDs),
// each of which has its own L2 cache and never takes over another's work.
#pragma once

#include "pipelines/rows.hpp"

namespace sparge::attention {

// The workgroup's place among `sequences` x `length` items. Each XCD works through its own run of
// whole sequences. Those left over are shared by all XCDs, since none should idle.
CK_TILE_DEVICE uint32_t item_by_xcd(uint32_t sequences, uint32_t length, uint32_t xcds) {
    const uint32_t run = sequences / xcds * length, id = blockIdx.x;
    return id < xcds * run ? id % xcds * run + id / xcds : id;
}

struct WorkTile {
    int batch;
    int head;
    int kv_head;
    int q_block;

    static CK_TILE_DEVICE WorkTile schedule(const AttentionArgs& args, uint32_t blocks_q) {
        if (!args.row_order) {
            return by_heads(args, blocks_q);
        }
        const uint32_t row = load_uniform(args.row_order + blockIdx.x);
        const uint32_t sequence = row / blocks_q, heads = args.heads_q;
        return of(args, sequence / heads, sequence % heads, row % blocks_q);
    }

private:
    // For heads that take equally long. A head's K and V stay in one L2, as do those of a GQA
    // group. Later Q blocks go first: under a causal mask they take longest.
    static CK_TILE_DEVICE WorkTile by_heads(const AttentionArgs& args, uint32_t blocks_q) {
        const uint32_t heads = args.launch_heads;
        const uint32_t item = item_by_xcd(args.batch * heads, blocks_q, args.xcds);

        const uint32_t launched = item / blocks_q % heads;
        const uint32_t head = args.head_remap ? load_uniform(args.head_remap + launched) : launched;
        return of(args, item / blocks_q / heads, head, blocks_q - 1 - item % blocks_q);
    }

    static CK_TILE_DEVICE WorkTile of(const AttentionArgs& args, uint32_t batch, uint32_t head,
                                      uint32_t q_block) {
        return {int(batch), int(head), int(head / (uint32_t(args.heads_q) / args.heads_k)),
                int(q_block)};
    }
};

} // namespace sparge::attention
