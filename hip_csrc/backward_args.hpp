// Launch arguments of the backward pass over blocks. Plain C++: the host binding includes this too.
#pragma once

#include <cstdint>

#include "attention_args.hpp"
#include "pattern_args.hpp"

namespace sparge {

// A contiguous [B, heads, length, width].
constexpr AttentionOperand packed(void* data, int64_t heads, int64_t length, int64_t width) {
    return {data, heads * length * width, length * width, width};
}

// Atomics are so slow that many keys must share each addition to dQ. So the workgroup of a fused
// kernel holds several blocks of keys, and walks the union of their lists. An entry of this merged
// list has the query block above its member bits. Those are two for each chunk of the keys: whether
// the chunk's own list has the block as a full entry, or as a masked one.
constexpr int32_t kFusedTile = 256, kChunk = 64, kMemberBits = 2 * kFusedTile / kChunk;

// Over all merged lists.
struct Census {
    uint32_t chunks; // that are members
    uint32_t entries;
};

// Only the device knows the lists, so both ways are launched, and one returns at once.
struct Choice {
    const Census* census; // null if there is no fused launch
    uint32_t least_keys;  // that an entry must have on average for the fused kernel to run
};

// The queries or the keys. The two sides' x give the scores, and their y the weights' gradients.
struct Side {
    AttentionOperand x; // Q or K
    AttentionOperand y; // dO or V
    int32_t length;
    int32_t block; // tokens in a block of the LUT: 64, 128 or 256
};

// A workgroup holds a tile of its own side, and walks the other side's blocks in that tile's list.
struct BackwardArgs {
    Side own, other;
    BlockLut lut;
    Choice choice;

    AttentionOperand dx, dy; // the own side's gradients, with `parts` heads; queries have no dy
    float* terms;            // [B, Hq, Sq, 2], from RowTermsArgs

    // Fused instances only.
    BlockLut merged;
    float* dq_sums;        // [B, Hq, Sq, D]
    void* transposed_keys; // [workgroups, kFusedTile, D]

    const uint8_t* key_mask; // [B, Sk], nonzero for real keys; may be null
    int64_t key_mask_stride;

    int32_t batch;
    int32_t heads;      // of the queries
    int32_t parts;      // into which the query heads are cut; a workgroup sums over one
    int32_t part_heads; // query heads in a part
    int32_t group;      // query heads for each KV head
    int32_t partial;    // dx and dy are fp32, since a group has several parts
    int32_t min_offset; // a cell is seen when min_offset <= other - own <= max_offset
    int32_t max_offset;
    int32_t xcds;
    float scale;
    float exponent_scale; // times log2(e)
    Softcap softcap;
};

// A query's terms are its shift, which is -lse in log2 units, and delta = out . d_out - d_lse.
// gfx950 stores -delta.
struct RowTermsArgs {
    AttentionOperand out, d_out;
    const float* lse; // [B, Hq, Sq], like d_lse
    const float* d_lse;
    float* terms;   // [B, Hq, Sq, 2]
    Census* census; // cleared, unless it is null
    int32_t heads;
    int32_t length;
};

// gradient[b, h] = factor * the sum of sums[b, h * parts + p] over p.
struct RoundSumsArgs {
    AttentionOperand sums; // fp32
    AttentionOperand gradient;
    int32_t heads;
    int32_t length;
    int32_t parts;
    float factor;
    Choice choice; // if it has a census, only the fused kernel's sums are taken
};

struct MergeListsArgs {
    BlockLut lut;
    uint32_t* entries; // as many as the LUT has room for
    ListEnds* counts;  // [B|1, Hq|1, tiles], as the LUT's
    int32_t* starts;
    Census* census;
    int32_t seq_k;
    int32_t block_n;
};

// Row terms and sums give a workgroup of so many threads to so many tokens of a head.
constexpr int32_t kTokenPassThreads = 256, kTokenPassRows = 64;

// The own tokens of a workgroup that is not fused. All have a wave for every 32.
constexpr int32_t backward_tile(int32_t block) { return block < 128 ? block : 128; }

} // namespace sparge
