// Which Q block a workgroup computes.
#pragma once

#include "pipelines/rows.hpp"

namespace sparge::attention {

// MI300X deals workgroups round-robin to 8 chiplets (XCDs), each with its own L2 cache.
constexpr uint32_t kChiplets = 8;

struct WorkTile {
    int batch;
    int head;
    int kv_head;
    int q_block;

    // Each chiplet works through its own run of consecutive heads, so that a head's K and V stay
    // in one L2, as do those of a GQA group. The heads left over are shared by all chiplets, since
    // none should idle. Later Q blocks go first: under a causal mask they take longest.
    static CK_TILE_DEVICE WorkTile schedule(const AttentionArgs& args, uint32_t blocks_q) {
        const uint32_t heads = args.launch_heads;
        const uint32_t run = args.batch * heads / kChiplets * blocks_q;
        const uint32_t id = blockIdx.x;
        const uint32_t item = id < kChiplets * run ? id % kChiplets * run + id / kChiplets : id;

        const uint32_t launched = item / blocks_q % heads;
        const uint32_t head = args.head_remap ? load_uniform(args.head_remap + launched) : launched;
        return {int(item / blocks_q / heads), int(head),
                int(head / (uint32_t(args.heads_q) / args.heads_k)),
                int(blocks_q - 1 - item % blocks_q)};
    }
};

} // namespace sparge::attention
