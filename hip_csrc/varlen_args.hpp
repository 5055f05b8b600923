// Launch arguments of attention on a ragged batch. Plain C++: the host binding includes this too.
// The schedule kernel writes the requests and the blocks, so no length reaches the host.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention_args.hpp"

namespace sparge {

constexpr int32_t kVarlenBlock = 128; // queries, and keys

// Divides numbers below 2^30 by multiplying. One that is all zeros gives the quotient 0.
struct Divisor {
    uint32_t value, multiplier, shift;

    static constexpr Divisor of(uint32_t value) {
        const uint32_t shift = value > 1 ? 32 - __builtin_clz(value - 1) : 0;
        return {value, uint32_t(((uint64_t{1} << (30 + shift)) + value - 1) / value), shift};
    }

    constexpr uint32_t quotient(uint32_t n) const {
        return uint32_t(uint64_t{4 * n} * multiplier >> 32) >> shift;
    }
    constexpr uint32_t remainder(uint32_t n) const { return n - quotient(n) * value; }
};

// Key c of a request is token `page_size.remainder(c)` of the page that entry
// `page_size.quotient(c)` of its row of the table names. Packed keys are one endless page, in
// which key c is token `first_key + c`.
struct KvCache {
    AttentionOperand k, v; // `batch_stride` leads from page to page
    const int32_t* table;  // a row for each request; null for packed keys
    int64_t table_stride;
    Divisor page_size; // zeros for packed keys
    uint32_t pages;    // 1 for packed keys

    const float* k_scale; // [Hk]; these four are for fp8 caches only
    const float* v_scale;
    int32_t k_scale_stride;
    int32_t v_scale_stride;
};

struct VarlenRequest {
    int32_t first_query; // in Q
    int32_t seq_q;
    int32_t first_key; // in packed K; 0 with pages
    int32_t seq_k;
    int32_t min_offset; // query r sees key c when min_offset <= c - r <= max_offset,
    int32_t max_offset; // and the last query sees up to the last key

    // Only a long request has a map, lists and pooled keys.
    int32_t slot;             // among the long requests, or -1
    int32_t first_long_block; // among their Q blocks

    constexpr bool is_long() const { return slot >= 0; }

    // The keys before it may hold anything, and so may the entries of their pages.
    constexpr int32_t first_seen_key() const { return std::max(min_offset, 0); }
};

// The work of Hq workgroups. A request that is bad or has no queries gets none: the schedule writes
// its rows. One with queries that see no key does get them.
struct VarlenBlock {
    int32_t request; // -1 for a spare entry
    int32_t q_block; // within the request

    // A split block has `splits` entries, and each takes its share of the tiles. For the block's
    // query i of n, it writes token `first_partial + split * n + i` of the partial results.
    int32_t split;
    int32_t splits; // 1 writes straight to the output
    int32_t first_partial;
};

// A row that keeps all of many keys would outlast the rest of its launch. So these blocks are
// split: a one-token decode, and those of a long request that hold one of its exact last rows.
constexpr int32_t kMostSplits = 4;

// `keys` are those from the request's first seen key on. Nothing else may count, or a request's
// result would depend on its batch.
constexpr int32_t count_splits(int32_t keys) {
    constexpr int32_t kShortestSplit = 4096;
    return std::clamp(keys / kShortestSplit, 1, kMostSplits);
}

// Rows of results. `out` is [tokens, Hq, Dv] in Q's dtype, and `lse` is contiguous [tokens, Hq].
struct VarlenResults {
    AttentionOperand out;
    float* lse;
};

// Each long request's tables are those of a call with a batch of one, and start where the request
// before it would end if it had `most_blocks_k` and `most_groups`.
struct LongTables {
    const uint8_t* map;     // [Hq, own Nq, own Nk] of TileKind; null unless the call fills
    const int32_t* indices; // likewise, and never null
    const ListEnds* counts; // [Hq, own Nq]

    // The means of an fp8 cache are those of Fp8Widener's values, without its factor or a scale.
    const void* pooled_k; // [Hk, own Ng, D], in Q's dtype
    const void* pooled_v; // [Hk, own Ng, Dv]
    const float* biases;  // [Hk, own Ng]

    int32_t most_blocks_k;
    int32_t most_groups;
};

// The one argument of the attention kernel, and of the kernel that then combines the splits. Each
// runs `block_count * heads_q` workgroups of `attention_threads(kVarlenBlock)` threads.
struct VarlenArgs {
    AttentionOperand q; // [T, Hq, D]; no batch stride is read here or in the results
    VarlenResults results;
    VarlenResults partials; // null if no block can be split
    KvCache cache;
    LongTables tables;

    const VarlenRequest* requests; // [B]
    const VarlenBlock* blocks;     // [block_count]

    // Each workgroup's row of [Hq, block_count]. Null starts the blocks in their own order, which
    // should then have the longest first.
    const uint32_t* row_order;
    int32_t block_count;

    int32_t heads_q;
    int32_t heads_k;
    float scale;   // of q.k; positive
    float softcap; // capped instances only
};

} // namespace sparge
