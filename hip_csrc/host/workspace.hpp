// How the stages divide the caller's workspace.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "host/problem.hpp"

namespace sparge::host {

// The first byte of each buffer, and the byte after its last.
using Layout = std::map<std::string, std::pair<int64_t, int64_t>>;

// Puts buffers one after the other, and notes them in `layout` if there is one.
struct Placer {
    static constexpr int64_t kAlignment = 256;

    Address base;
    int64_t bytes;
    Layout* layout;

    template <typename Element>
    void operator()(Element*& buffer, const char* name, bool needed, int64_t elements) {
        if (needed && elements > 0) {
            const int64_t size = elements * int64_t{sizeof(Element)};
            buffer = pointer<Element>(base + bytes);
            if (layout) {
                (*layout)[name] = {bytes, bytes + size};
            }
            bytes += (size + kAlignment - 1) / kAlignment * kAlignment;
        }
    }
};

// Buffers that the problem does not need are null. prediction_args.hpp gives their shapes.
struct Workspace {
    KeyBits* key_bits = nullptr;
    float* pooled_k = nullptr;
    float* k_centre = nullptr;
    float* k_similarity = nullptr;
    uint8_t* map = nullptr;
    int32_t* indices = nullptr; // holds a row's scores before its list
    int32_t* counts = nullptr;
    uint32_t* kept = nullptr;
    uint32_t* row_order = nullptr; // of one group of heads at a time
    int8_t* q8 = nullptr;
    float* q_scale = nullptr;
    float* row_bias = nullptr;
    int8_t* k8 = nullptr;
    float* k_scale = nullptr;
    float* v_amax = nullptr;
    float* v_scale = nullptr;
    uint8_t* v8 = nullptr;
    ProbeLse* probe_lse = nullptr;
    float* mean_query = nullptr;
    float* query_deviation = nullptr;
    uint16_t* group_k = nullptr;
    uint16_t* group_v = nullptr;
    float* group_biases = nullptr;
    float* group_spreads = nullptr;
    int8_t* group_k8 = nullptr;
    float* group_k_scale = nullptr;
    uint8_t* group_v8 = nullptr;

    int64_t bytes = 0;

    Workspace(const Problem& problem, Address base, Layout* layout = nullptr) {
        Placer place{base, 0, layout};
        const int64_t cells = problem.map_rows() * problem.blocks_k();
        const int64_t queries = problem.q_sequences() * problem.seq_q;
        const int64_t keys = problem.k_sequences() * problem.seq_k;
        const int64_t block_channels = problem.key_blocks() * problem.head_dim;
        const int64_t head_channels = problem.k_sequences() * problem.head_dim;

        place(key_bits, "key_bits", problem.has_key_mask, problem.batch * problem.blocks_k());
        place(pooled_k, "pooled_k", (problem.selects && !problem.probes) || problem.centres_k,
              block_channels);
        place(k_centre, "k_centre", problem.centres_k, head_channels);
        place(k_similarity, "k_similarity", problem.tests_similarity, problem.key_blocks());
        place(map, "map", !problem.given_lut, cells);
        place(indices, "indices", problem.selects || problem.builds_lut, cells);
        place(counts, "counts", problem.builds_lut, 3 * problem.map_rows());
        place(kept, "kept", problem.orders_rows && !problem.given_lut, problem.map_rows());
        place(row_order, "row_order", problem.orders_rows, problem.map_rows());
        place(q8, "q8", problem.int8_qk, queries * problem.head_dim);
        place(q_scale, "q_scale", problem.int8_qk, queries);
        place(row_bias, "row_bias", problem.int8_qk && problem.centres_k, queries);
        place(k8, "k8", problem.int8_qk, keys * problem.head_dim);
        place(k_scale, "k_scale", problem.int8_qk, problem.key_blocks());
        place(v_amax, "v_amax", problem.fp8_v, block_channels);
        place(v_scale, "v_scale", problem.fp8_v, head_channels);
        place(v8, "v8", problem.fp8_v, block_channels * problem.block_n);
        place(probe_lse, "probe_lse", problem.probes, cells);

        const Problem pooled = problem.over_groups();
        const int64_t groups = pooled.k_sequences() * pooled.seq_k;
        const bool fills = problem.fills;
        place(mean_query, "mean_query", problem.tilts, head_channels);
        place(query_deviation, "query_deviation", problem.spreads || problem.surveys,
              head_channels);
        place(group_k, "group_k", fills, groups * problem.head_dim);
        place(group_v, "group_v", fills, groups * value_dim(problem.head_dim));
        place(group_biases, "group_biases", fills, groups);
        place(group_spreads, "group_spreads", problem.surveys, groups);
        place(group_k8, "group_k8", fills && problem.int8_qk, groups * problem.head_dim);
        place(group_k_scale, "group_k_scale", fills && problem.int8_qk, pooled.key_blocks());
        place(group_v8, "group_v8", fills && problem.fp8_v,
              pooled.key_blocks() * problem.head_dim * problem.block_n);
        bytes = place.bytes;
    }
};

} // namespace sparge::host
