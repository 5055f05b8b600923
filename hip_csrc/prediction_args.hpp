// Launch arguments of the prediction kernels. Plain C++: the host binding includes this too.
// Every kernel takes one struct by value and runs on a grid of one dimension, all but the probe
// and the row order with one wave per workgroup. Tables are contiguous; unused pointers are null.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "attention_args.hpp"
#include "pattern_args.hpp"

namespace sparge {

constexpr int32_t kWaveSize = 64;

constexpr int32_t cdiv(int32_t count, int32_t size) { return (count + size - 1) / size; }

// A sequence of keys, cut into blocks.
struct KeyBlocks {
    int32_t seq_k;
    int32_t block_n; // 64 or 128

    // Rounds towards minus infinity.
    constexpr int32_t block_of(int32_t key) const { return key >> __builtin_ctz(block_n); }
    constexpr int32_t blocks_before(int32_t key) const { return block_of(key + block_n - 1); }
    constexpr int32_t blocks() const { return blocks_before(seq_k); }
};

// Which keys of a block are real: key c is bit c % 64 of word c / 64. Bits past the block are 0.
struct KeyBits {
    uint64_t words[2];
};

// A number for every query head, or a table with one for each.
struct PerHead {
    const float* table;
    float value;

    constexpr float of(int32_t head) const { return table ? table[head] : value; }
};

// One workgroup per batch item and K block.
struct KeyBitsArgs {
    const uint8_t* key_mask; // [B, Sk]
    int64_t key_mask_stride;
    KeyBits* key_bits; // [B, Nk]
    KeyBlocks keys;
};

// One workgroup per batch item, KV head and K block. Only the outputs given are computed.
struct KStatsArgs {
    AttentionOperand k;
    const KeyBits* key_bits; // [B, Nk]; null means that every key is real
    const float* centre;     // [B, Hk, D], subtracted from every key
    float* pooled;           // [B, Hk, Nk, D]
    float* similarity;       // [B, Hk, Nk]
    int8_t* k8;              // [B, Hk, Sk, D]; this and the scale need a quantising instance
    float* k_scale;          // [B, Hk, Nk]
    int32_t heads_k;
    KeyBlocks keys;
};

// One workgroup per batch item and KV head.
struct KMeanArgs {
    const KeyBits* key_bits;
    const float* pooled; // [B, Hk, Nk, D], not centred
    float* centre;       // [B, Hk, D]
    int32_t heads_k;
    KeyBlocks keys;
};

// One workgroup per batch item, KV head and K block. Fills either `amax` or `v8`.
struct VStatsArgs {
    AttentionOperand v;
    const KeyBits* key_bits;
    float* amax;          // [B, Hk, Nk, D], the largest magnitudes
    const float* v_scale; // [B, Hk, D]
    uint8_t* v8;          // [B, Hk, Nk, D, block_n]
    int32_t heads_k;
    KeyBlocks keys;
};

// One workgroup per batch item and KV head.
struct VScaleArgs {
    const float* amax;
    float* v_scale;
    int32_t blocks_k;
};

constexpr int32_t kMeanQueryRows = 32; // evenly spaced queries of each head

// One workgroup per batch item and KV head.
struct MeanQueryArgs {
    AttentionOperand q;
    float* mean_query;   // [B, Hk, D]: the mean query, scaled to give scores in log2 units
    float* deviation;    // [B, Hk, D], or null: of each channel, scaled to give natural scores
    int32_t group_heads; // query heads for each KV head
    int32_t heads_k;
    int32_t seq_q;
    float scale;
};

constexpr float kSpreadShare = 0.25f, kMostSpread = 1.0f; // as in sparge_rocm/_core/options.py

// One workgroup per batch item, KV head and group of keys.
struct GroupsArgs {
    AttentionOperand k, v;
    const KeyBits* key_bits;
    const float* mean_query;      // null weights a group's keys equally
    const float* query_deviation; // null unless spreads are added or stored
    const float* centre; // [B, Hk, D], the key of an empty or non-finite group; null means zero
    void* pooled_k;      // [B, Hk, Ng, D], in the dtype of k
    void* pooled_v;      // [B, Hk, Ng, Dv]
    float* biases;       // [B, Hk, Ng], in log2 units
    float* spreads;      // [B, Hk, Ng], or null
    int32_t heads_k;
    KeyBlocks keys;
    int32_t adds_spread; // to the bias
};

constexpr int32_t kProbeRows = 4;     // evenly spaced queries of each Q block
constexpr int32_t kProbedBlocks = 32; // Q blocks to a workgroup, those of each head counted
constexpr int32_t kProbeThreads = attention_threads(kProbeRows * kProbedBlocks);

constexpr int32_t probing_query(int32_t block, int32_t probe, int32_t block_m, int32_t seq_q) {
    const int32_t query = block * block_m + (2 * probe + 1) * block_m / (2 * kProbeRows);
    return query < seq_q ? query : seq_q - 1;
}

// For each probing query, the natural log-sum-exp of its scores in one tile. It is NaN if the
// score of any real key is not finite, even one outside the window.
struct alignas(16) ProbeLse {
    float of_row[kProbeRows];
};

// One workgroup per batch item, set of heads, run of their Q blocks and split of the K blocks.
struct ProbeArgs {
    AttentionArgs call; // q, k, the sizes, the window and the scale
    PerHead threshold;  // a head that keeps everything is not probed
    const KeyBits* key_bits;
    ProbeLse* lse;   // [B, Hq, Nq, Nk]; written wherever the window touches a tile
    int32_t block_m; // a power of two
    uint32_t num_splits;
    // So many query heads of a KV head make a set, and share the tiles of K. A few queries then
    // still fill the workgroups, and a causal mask cuts less of each.
    uint32_t shared_heads;

    constexpr int32_t blocks_q() const { return KeyBlocks{call.seq_q, block_m}.blocks(); }
    constexpr uint32_t runs() const {
        return cdiv(blocks_q() * shared_heads, kProbedBlocks);
    } // of a set

    // As many as are wanted, unless they would be short.
    constexpr void split_keys(uint32_t wanted) {
        constexpr uint32_t kShortest = 1024;
        num_splits = std::max(std::min(wanted, call.seq_k / kShortest), 1u);
    }
};

// A bool [B, Hq, Nq, Nk] view.
struct BlockMask {
    const uint8_t* data;
    int64_t batch_stride;
    int64_t head_stride;
    int64_t row_stride;
    int64_t column_stride;
};

enum class Rule : int32_t { topk, cdf, fidelity };

// As in sparge_rocm/_core/options.py.
constexpr int32_t kSurveyRows = 32;
constexpr float kSurveyWeight = 2.5f, kFlat = 0.9f;

// How a row chooses its blocks.
struct SelectionRule {
    PerHead threshold;
    PerHead sim_threshold;       // negative: every block counts as similar
    const int32_t* dense_tokens; // [dense_spans, 2], the bounds of Python slices
    int32_t dense_spans;
    Rule kind; // what `threshold` is
    int32_t attention_sink;
    int32_t keep_diagonal;
    int32_t diagonal;        // query r's diagonal key is r + diagonal
    int32_t before_diagonal; // how many blocks to the left of the diagonal it forces too
    int32_t round_up;        // a row that would keep nearly everything keeps everything
    int32_t exact_rows;      // the rows of so many last queries keep everything
    int32_t least_kept;      // blocks, under Rule::fidelity
};

// One workgroup per batch item, query head and Q block.
struct BlockMapArgs {
    AttentionOperand q;
    BlockMask block_mask; // if it has data, nothing is predicted
    SelectionRule rule;
    const KeyBits* key_bits;
    const ProbeLse* probe_lse; // null means that blocks are scored by `pooled_k`
    const float* pooled_k;
    const float* k_similarity; // read by heads whose sim_threshold is not negative

    // `scores` may be the same memory as `indices`: a row's scores are dead before it is listed.
    float* scores;    // [B, Hq, Nq, Nk], scratch
    uint8_t* map;     // [B, Hq, Nq, Nk], the Jenga form; always written
    int32_t* indices; // [B, Hq, Nq, Nk], the VSA form
    int32_t* counts;  // [B, Hq, Nq] of ListEnds; null means that no list is wanted

    // Quantising instances only.
    const float* k_centre; // [B, Hk, D]; null if K is not centred
    int8_t* q8;            // [B, Hq, Sq, D]
    float* q_scale;        // [B, Hq, Sq]
    float* row_bias;       // [B, Hq, Sq]; written if K is centred

    int32_t heads_q;
    int32_t heads_k;
    int32_t seq_q;
    KeyBlocks keys;
    int32_t block_m;
    int32_t min_offset;
    int32_t max_offset;
    float scale;
    int32_t fills; // whether to mark the dropped blocks that the window does not cut as kFilled

    uint32_t* kept; // [B, Hq, Nq], the number of kept blocks; may be null

    // As GroupsArgs has them. Blocks are ranked by need if there are spreads.
    const void* group_k;
    const float* group_biases;
    const float* group_spreads;
};

constexpr int32_t kRowOrderThreads = 16 * kWaveSize;

// The greatest length in the class after the one that ends at `longest`. Narrower classes balance
// the XCDs better, and wider ones keep more of a head's rows together.
constexpr uint32_t next_length_class(uint32_t longest) { return longest * 4 / 5; }

// One workgroup per class of lengths, from `longest` down to `overhead`.
struct RowOrderArgs {
    const uint32_t* kept;      // [B, Hq, Nq]; null takes the lengths of `lut`
    const int32_t* head_remap; // this and the heads as in AttentionArgs
    uint32_t* order;           // [rows]
    uint32_t rows;             // the attention kernel's workgroups
    uint32_t heads_q;
    uint32_t launch_heads;
    uint32_t blocks_q;
    uint32_t overhead; // a row's length is this, at least 1, and its kept blocks
    uint32_t longest;  // a longer row counts as this long
    uint32_t xcds;
    BlockLut lut;

    constexpr int32_t classes() const {
        int32_t count = 0;
        for (uint32_t length = longest; length >= overhead; length = next_length_class(length)) {
            ++count;
        }
        return count;
    }
};

static_assert(sizeof(KeyBits) == 16 && sizeof(PerHead) == 16);
static_assert(offsetof(KeyBitsArgs, keys) == 24 && sizeof(KeyBitsArgs) == 32);
static_assert(offsetof(KStatsArgs, heads_k) == 80 && sizeof(KStatsArgs) == 96);
static_assert(offsetof(VStatsArgs, heads_k) == 64 && sizeof(VStatsArgs) == 80);
static_assert(offsetof(VScaleArgs, blocks_k) == 16 && sizeof(VScaleArgs) == 24);
static_assert(offsetof(KMeanArgs, heads_k) == 24 && sizeof(KMeanArgs) == 40);
static_assert(offsetof(SelectionRule, dense_spans) == 40 && sizeof(SelectionRule) == 80);
static_assert(offsetof(BlockMapArgs, rule) == 72 && offsetof(BlockMapArgs, scores) == 184);
static_assert(offsetof(BlockMapArgs, heads_q) == 248 && sizeof(BlockMapArgs) == 320);
static_assert(offsetof(MeanQueryArgs, group_heads) == 48 && sizeof(MeanQueryArgs) == 64);
static_assert(offsetof(GroupsArgs, heads_k) == 128 && sizeof(GroupsArgs) == 144);
static_assert(sizeof(ProbeArgs) == sizeof(AttentionArgs) + 48);
static_assert(offsetof(RowOrderArgs, rows) == 24 && sizeof(RowOrderArgs) == 120);

} // namespace sparge
