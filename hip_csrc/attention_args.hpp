// Launch arguments of the attention kernels. Plain C++: the host binding includes this too.
#pragma once

#include <cstddef>
#include <cstdint>

#include "pattern_args.hpp"

namespace sparge {

// Fill pools the keys in groups of this many.
constexpr int32_t kGroupKeys = 32;

constexpr int32_t count_groups(int32_t keys) { return (keys + kGroupKeys - 1) / kGroupKeys; }

// A page of a cache holds a whole number of slabs.
constexpr int32_t kSlabKeys = 16;

// Of V and the output. DeepSeek's heads have 192 channels in Q and K, and fewer here.
constexpr int32_t value_dim(int32_t head_dim) { return head_dim == 192 ? 128 : head_dim; }

// The values of the map. A filled block is a dropped one whose groups stand in for it.
enum TileKind : uint8_t { kDropped = 0, kFull = 1, kMasked = 2, kFilled = 3 };

// A tile of 128 tokens is addressed with 32-bit byte offsets from a 64-bit base.
constexpr int64_t kMaxTokenStride = (int64_t{1} << 23) - 1;

// A [B, H, S, D] view whose last dimension is contiguous. Strides count elements and are not
// negative; every token starts on a multiple of 4 bytes.
struct AttentionOperand {
    void* data;
    int64_t batch_stride;
    int64_t head_stride;
    int64_t token_stride; // at most kMaxTokenStride
};

// The means of the groups make a second, shorter sequence of Ng keys, in the same form as K and V.
struct PooledKeys {
    AttentionOperand k, v;
    const float* k_scale; // [B, Hk, tiles of groups]; 8-bit instances only
    const float* biases;  // [B, Hk, Ng], in log2 units; -inf with no real key, NaN if not finite
};

// The kernel's one argument, passed by value. Tables are contiguous; unused pointers are null.
struct AttentionArgs {
    // 8-bit instances take int8 q and k here. With fp8 PV, v is [B, Hk, Nk, D, block_n]: every
    // tile transposed, zero at padded keys and past Sk, with token_stride = D.
    AttentionOperand q, k, v, out;
    float* lse; // [B, Hq, Sq]

    // VSA. Without element masks it is [B, Hq, Nq, Nk], and its strides are not read. It lists no
    // pooled tiles: fill finds them in the map.
    BlockLut lut;
    const uint8_t* map; // Jenga and fill: [B, Hq, Nq, Nk] of TileKind

    const uint8_t* key_mask; // [B, Sk], nonzero for real keys; read by masked instances if not null
    int64_t key_mask_stride; // between batch items; may be 0

    const float* pv_thresholds; // [Hq]; null means pv_threshold for every head
    const int32_t* head_remap;  // [launch_heads] query heads; null means 0, 1, 2, ...

    // 8-bit instances: q.k = q_scale * k_scale * (q8.k8) + row_bias. A scale may be 0, and is
    // not finite if its query, or a key of its block, is not.
    const float* q_scale;  // [B, Hq, Sq]
    const float* k_scale;  // [B, Hk, Nk]
    const float* v_scale;  // [B, Hk, D]; v = v_scale * v8
    const float* row_bias; // [B, Hq, Sq]: q.mean(k), which changes only lse; may be null

    int32_t batch;
    int32_t heads_q;
    int32_t heads_k;
    int32_t launch_heads; // heads_q, or the length of head_remap
    int32_t seq_q;
    int32_t seq_k;
    int32_t min_offset; // query r sees key c when min_offset <= c - r <= max_offset
    int32_t max_offset;
    float scale;        // of q.k; positive
    float pv_threshold; // log2 units

    PooledKeys pooled; // fill instances only

    const uint32_t* row_order; // each workgroup's row of [B, Hq, Nq]; null places them by heads
    int32_t xcds;

    Softcap softcap; // capped instances only
};

static_assert(sizeof(AttentionOperand) == 32);
static_assert(offsetof(AttentionArgs, lse) == 128);
static_assert(offsetof(AttentionArgs, key_mask) == 208);
static_assert(offsetof(AttentionArgs, q_scale) == 240);
static_assert(offsetof(AttentionArgs, batch) == 272);
static_assert(offsetof(AttentionArgs, scale) == 304);
static_assert(offsetof(AttentionArgs, pooled) == 312 && sizeof(AttentionArgs) == 416);

// One wave of 64 lanes per 32 query rows. All LDS is static.
constexpr int32_t attention_threads(int32_t block_m) { return 2 * block_m; }

// The grid has one dimension, with a workgroup per Q block and launched head.
constexpr int64_t attention_workgroups(const AttentionArgs& args, int32_t block_m) {
    return int64_t{args.batch} * args.launch_heads * ((args.seq_q + block_m - 1) / block_m);
}

} // namespace sparge
