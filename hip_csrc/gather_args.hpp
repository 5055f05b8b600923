// Launch arguments of the gather kernels. Plain C++: the host binding includes this too.
#pragma once

#include <cstdint>

#include "attention_args.hpp"
#include "pattern_args.hpp"

namespace sparge {

// A row of `KeyIndex.groups`.
struct QueryGroup {
    int32_t q_start, q_stop;
    int32_t begin, full_end, end;
};

// The tables of sparge_rocm/_core/key_index.py, in its order. Absent ones are null.
struct KeyIndex {
    const void* indices;
    const QueryGroup* groups;
    const uint32_t* query_bits;
    const int32_t* box_ids;
    const Box* boxes;

    int64_t batch_stride; // in entries
    int64_t group_stride;
    int64_t head_stride;
    int32_t entry_bytes; // 4 or 8
    int32_t width;       // of a row of `indices`
    int32_t num_groups;
    int32_t group_size;
    int32_t run_length;
    int32_t diagonal; // within [-seq_q, seq_k]
};

// A list is addressed with 32-bit byte offsets, and its keys are counted in 32 bits.
constexpr int64_t kMaxListKeys = int64_t{1} << 27;

// The kernel that combines the splits gives each to a lane.
constexpr int32_t kMaxSplits = 64;

// The channels of a token that share a scale, where tokens have their own.
constexpr int32_t kScaleGroup = 128;

// The rows of a group are its (query, head) pairs for one KV head, query by query. A workgroup
// takes a tile of them through one split of the group's list.
struct GatherArgs {
    // A score is q.k + q_pe.k_pe. With no such channels, q_pe and k_pe are q and k.
    AttentionOperand q, k, v, q_pe, k_pe;
    // With several splits these are fp32 [B * splits, Hq, Sq, Dv] and [B * splits, Hq, Sq].
    AttentionOperand out, lse;
    // Of an fp8 cache: fp32, for each head or for each token and group of channels. Null is 1.
    AttentionOperand k_scale, v_scale;
    KeyIndex index;

    int32_t batch;
    int32_t heads_k;
    int32_t group; // query heads for each KV head
    int32_t seq_q;
    int32_t seq_k;
    int32_t dim; // the three of them are multiples of 8
    int32_t pe_dim;
    int32_t value_dim;
    int32_t tile_rows; // at most the instance's
    int32_t tiles;     // of a group
    int32_t splits;
    int32_t xcds;
    float scale;     // positive
    Softcap softcap; // its ceiling is 0 if there is none
};

struct CombineArgs {
    const float* outs; // [B, splits, Hq, seq_q, value_dim]
    const float* lses; // [B, splits, Hq, seq_q]
    AttentionOperand out, lse;
    int32_t heads_q;
    int32_t seq_q; // those that the index covers
    int32_t value_dim;
    int32_t splits;
};

// A workgroup of that kernel is one wave, and takes this much of one row.
constexpr int32_t kCombineThreads = 64;
constexpr int32_t kCombinedChannels = 4 * kCombineThreads;

} // namespace sparge
