// Launch arguments of what precedes attention on a ragged batch: the schedule kernel, and the
// prediction kernels on the long requests. Plain C++: the host binding includes this too.
#pragma once

#include <cstdint>

#include "prediction_args.hpp"
#include "varlen_args.hpp"

namespace sparge {

// As in sparge_rocm/_core/break_even.py.
struct BreakEven {
    int64_t queries, keys, work;

    constexpr bool is_reached(int32_t seq_q, int32_t seq_k) const {
        return seq_q >= queries && seq_k >= keys && int64_t{seq_q} * seq_k >= work;
    }
};

constexpr int32_t kScheduleThreads = 4 * kWaveSize;

// Any number of workgroups. sparge_rocm/_core/varlen.py says which lengths and pages are bad.
struct ScheduleArgs {
    const int32_t* cu_seqlens_q;
    const int32_t* cu_seqlens_k; // null with pages
    const int32_t* seqused_k;    // may be null without
    KvCache cache;

    VarlenRequest* requests; // [batch]; only those with blocks are written
    VarlenBlock* blocks;     // [block_count]
    int32_t* long_blocks;    // [long_block_count]: the request of each long one's Q block, or -1
    VarlenResults results;   // for the rows that no block has; `out` is contiguous

    BreakEven break_even; // applies if there may be long blocks
    int32_t batch;
    int32_t block_count;
    int32_t long_block_count;
    int32_t tokens;      // of Q
    int32_t packed_keys; // tokens of K
    int32_t max_seq_q;
    int32_t max_seq_k;
    int32_t left, right; // of the window; negative if unbounded
    int32_t exact_rows;  // at most kVarlenBlock
    int32_t heads_q;
    int32_t heads_k;
    int32_t value_dim;
    uint32_t workgroups;
};

// What turns the arguments of a prediction kernel into those of one long request.
struct LongRequests {
    KvCache cache;
    const VarlenRequest* requests;
    const int32_t* long_blocks;
    int32_t cache_format;  // an attention::Fp8
    int32_t most_blocks_k; // this and the next as in LongTables
    int32_t most_groups;
    int32_t heads_k;
    float softcap;
};

// `each` workgroups for each long block and KV head. `call` has the start of each table, and of Q.
template <typename Args>
struct RaggedArgs {
    Args call;
    LongRequests batch;
    uint32_t each;
};

// Sorts the workgroups of `attention`.
struct RaggedRowOrderArgs : RowOrderArgs {
    VarlenArgs attention;
};

} // namespace sparge
