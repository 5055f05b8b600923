// One call, as the Python back end describes it. The back end has validated it.
#pragma once

#include <array>
#include <cstdint>

#include "host/block_lut.hpp"
#include "host/runtime.hpp"
#include "prediction_args.hpp"

namespace sparge::host {

// What the size of the workspace depends on.
struct Problem {
    int32_t batch = 0;
    int32_t heads_q = 0;
    int32_t heads_k = 0;
    int32_t seq_q = 0;
    int32_t seq_k = 0;
    int32_t head_dim = 0;
    int32_t block_m = 0;
    int32_t block_n = 0;
    int32_t ragged_blocks_q =
        0; // of all items together, if they are the requests of a ragged batch

    bool has_key_mask = false;
    bool selects = false;          // some head scores its blocks
    bool tests_similarity = false; // some head also has a sim_threshold that is not negative
    bool probes = false;           // blocks are scored by the probe rather than by their means
    bool fills = false;
    bool tilts = false; // a mean query weights the keys of a pooled group
    bool surveys = false;
    bool spreads = false;
    bool centres_k = false;
    bool builds_lut = false; // VSA
    bool given_lut = false;  // the caller lists the tiles, so there is no map
    bool int8_qk = false;
    bool fp8_v = false;
    bool orders_rows = false;

    KeyBlocks keys() const { return {seq_k, block_n}; }
    int64_t blocks_q() const { return cdiv(seq_q, block_m); }
    int64_t blocks_k() const { return keys().blocks(); }
    int64_t q_sequences() const { return int64_t{batch} * heads_q; }
    int64_t k_sequences() const { return int64_t{batch} * heads_k; }
    int64_t map_rows() const {
        return heads_q * (ragged_blocks_q ? ragged_blocks_q : batch * blocks_q());
    }
    int64_t key_blocks() const { return k_sequences() * blocks_k(); }

    // The same call with fill's pooled groups for keys.
    Problem over_groups() const {
        Problem result = *this;
        result.seq_k = count_groups(seq_k);
        return result;
    }

    // In tiles, beside a row's kept ones. A prologue and an epilogue take about as long as one.
    int64_t row_overhead() const { return 1 + (fills ? over_groups().blocks_k() : 0); }
};

// A tensor of up to four dimensions. An absent one has address 0.
struct View {
    Address address = 0;
    std::array<int64_t, 4> strides{};

    AttentionOperand operand() const {
        return {pointer<void>(address), strides[0], strides[1], strides[2]};
    }
};

// A table with a value per query head or, if its address is 0, one value for all.
struct Threshold {
    Address table = 0;
    float value = 0.0f;

    PerHead per_head() const { return {pointer<const float>(table), value}; }
};

// The call's memory and the numbers that only kernels need.
struct Arguments {
    View q, k, v, out, key_mask, block_mask;
    LutAddresses lut{};
    LutStrides lut_strides{};
    Address lse = 0;
    Address workspace = 0;
    Address stream = 0;
    int32_t xcds = 1;

    float scale = 0.0f;
    double softcap = 0.0;
    float mean_query_scale = 0.0f; // 0 pools the groups by plain means
    int32_t min_offset = 0;
    int32_t max_offset = 0;
    int32_t diagonal = 0;
    bool causal = false;

    Rule rule = Rule::topk;
    bool attention_sink = false;
    bool keep_diagonal = false;
    bool round_up = false;
    Threshold threshold, sim_threshold, pv_threshold;
    Address dense_tokens = 0;
    int32_t dense_spans = 0;
    int32_t exact_rows = 0;
    int32_t least_kept = 1;
};

} // namespace sparge::host
