// The stages of one call. Each fills its kernel's arguments and queues it on the call's stream:
// nothing here allocates device memory or waits for the device.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention_args.hpp"
#include "host/problem.hpp"
#include "host/runtime.hpp"
#include "host/workspace.hpp"
#include "prediction_args.hpp"
#include "schedule_args.hpp"

namespace sparge::host {

class Launcher {
public:
    // With `ragged`, the items are a ragged batch's long requests, and `problem` has their bounds.
    Launcher(const Problem& problem, const Arguments& arguments,
             const LongRequests* ragged = nullptr)
        : problem_(problem), call_(arguments), buffers_(problem, arguments.workspace),
          ragged_(ragged) {}

    void key_bits(const Kernel& kernel) const {
        const KeyBitsArgs args{pointer<const uint8_t>(call_.key_mask.address),
                               call_.key_mask.strides[0], buffers_.key_bits, problem_.keys()};
        launch_waves(kernel, args, problem_.batch * problem_.blocks_k());
    }

    // The means of K's blocks as they are, from which k_mean finds the centre.
    void k_pool(const Kernel& kernel) const {
        launch_waves(kernel, k_pool_args(), problem_.key_blocks());
    }

    void k_mean(const Kernel& kernel) const {
        const KMeanArgs args{buffers_.key_bits, buffers_.pooled_k, buffers_.k_centre,
                             problem_.heads_k, problem_.keys()};
        launch_waves(kernel, args, problem_.k_sequences());
    }

    void k_stats(const Kernel& kernel) const {
        KStatsArgs args = k_pool_args();
        args.centre = buffers_.k_centre;
        args.similarity = buffers_.k_similarity;
        args.k8 = buffers_.k8;
        args.k_scale = buffers_.k_scale;
        launch_waves(kernel, args, problem_.key_blocks());
    }

    void v_amax(const Kernel& kernel) const {
        VStatsArgs args = v_args();
        args.amax = buffers_.v_amax;
        launch_waves(kernel, args, problem_.key_blocks());
    }

    void v_scale(const Kernel& kernel) const {
        const VScaleArgs args{buffers_.v_amax, buffers_.v_scale, problem_.keys().blocks()};
        launch_waves(kernel, args, problem_.k_sequences());
    }

    void v_quantise(const Kernel& kernel) const {
        VStatsArgs args = v_args();
        args.v_scale = buffers_.v_scale;
        args.v8 = buffers_.v8;
        launch_waves(kernel, args, problem_.key_blocks());
    }

    void mean_query(const Kernel& kernel) const {
        const MeanQueryArgs args{
            call_.q.operand(), buffers_.mean_query, buffers_.query_deviation, group(),
            problem_.heads_k,  problem_.seq_q,      call_.mean_query_scale};
        launch_waves(kernel, args, problem_.k_sequences());
    }

    void groups(const Kernel& kernel) const {
        GroupsArgs args{};
        args.k = call_.k.operand();
        args.v = (call_.v.address ? call_.v : call_.k).operand(); // prediction needs K alone
        args.key_bits = buffers_.key_bits;
        args.mean_query = buffers_.mean_query;
        args.query_deviation = buffers_.query_deviation;
        args.centre = buffers_.k_centre;
        args.pooled_k = buffers_.group_k;
        args.pooled_v = buffers_.group_v;
        args.biases = buffers_.group_biases;
        args.spreads = buffers_.group_spreads;
        args.adds_spread = problem_.spreads;
        args.heads_k = problem_.heads_k;
        args.keys = problem_.keys();
        launch_waves(kernel, args, problem_.k_sequences() * count_groups(problem_.seq_k));
    }

    // The groups are quantised like any keys and values, with the centre and V's scales of those.
    void group_k_quantise(const Kernel& kernel) const {
        const Problem pooled = problem_.over_groups();
        KStatsArgs args{};
        args.k = packed(buffers_.group_k, pooled.heads_k, pooled.seq_k);
        args.centre = buffers_.k_centre;
        args.k8 = buffers_.group_k8;
        args.k_scale = buffers_.group_k_scale;
        args.heads_k = pooled.heads_k;
        args.keys = pooled.keys();
        launch_waves(kernel, args, pooled.key_blocks());
    }

    void group_v_quantise(const Kernel& kernel) const {
        const Problem pooled = problem_.over_groups();
        VStatsArgs args{};
        args.v = packed(buffers_.group_v, pooled.heads_k, pooled.seq_k);
        args.v_scale = buffers_.v_scale;
        args.v8 = buffers_.group_v8;
        args.heads_k = pooled.heads_k;
        args.keys = pooled.keys();
        launch_waves(kernel, args, pooled.key_blocks());
    }

    void probe(const Kernel& kernel) const {
        // Few workgroups hold all the probing queries, so the keys are split too: until an
        // MI300X's 304 compute units have several workgroups each, or the splits get short.
        constexpr int64_t kWanted = 2048;
        ProbeArgs args{};
        describe_map(args.call);
        args.call.seq_k = problem_.seq_k;
        args.call.q = call_.q.operand();
        args.call.k = call_.k.operand();
        args.threshold = call_.threshold.per_head();
        args.key_bits = buffers_.key_bits;
        args.lse = buffers_.probe_lse;
        args.block_m = problem_.block_m;
        // A head with a threshold of its own may need no probing, unless it shares its workgroups.
        const bool apart = args.threshold.table && problem_.blocks_q() >= kProbedBlocks;
        args.shared_heads = apart ? 1 : group();
        const int64_t runs = problem_.q_sequences() / args.shared_heads * args.runs();
        if (ragged_) { // whose requests may have only half of the blocks that there is room for
            args.split_keys(kWanted);
            const int64_t each = spread(std::min(runs * args.num_splits, 2 * kWanted));
            const int64_t least =
                group() / args.shared_heads * cdiv(args.shared_heads, kProbedBlocks);
            launch_ragged(kernel, args, std::max(each, least), kProbeThreads);
        } else {
            args.split_keys(kWanted / runs);
            kernel.launch(args, runs * args.num_splits, kProbeThreads, call_.stream);
        }
    }

    void block_map(const Kernel& kernel) const {
        BlockMapArgs args{};
        describe_map(args);
        args.keys = problem_.keys();
        const auto& [batch, head, row, column] = call_.block_mask.strides;
        args.q = call_.q.operand();
        args.block_mask = {pointer<const uint8_t>(call_.block_mask.address), batch, head, row,
                           column};
        args.rule = selection_rule();
        args.key_bits = buffers_.key_bits;
        args.probe_lse = buffers_.probe_lse;
        args.pooled_k = buffers_.pooled_k;
        args.k_similarity = buffers_.k_similarity;
        args.scores = reinterpret_cast<float*>(buffers_.indices);
        args.map = buffers_.map;
        args.indices = buffers_.indices;
        args.counts = buffers_.counts;
        args.k_centre = buffers_.k_centre;
        args.q8 = buffers_.q8;
        args.block_m = problem_.block_m;
        args.fills = problem_.fills;
        args.kept = buffers_.kept;
        args.group_k = buffers_.group_k;
        args.group_biases = buffers_.group_biases;
        args.group_spreads = buffers_.group_spreads;
        if (ragged_) {
            launch_ragged(kernel, args, group(), kWaveSize);
        } else {
            launch_waves(kernel, args, problem_.map_rows());
        }
    }

    // For the `attention` that follows, with the same heads.
    void row_order(const Kernel& kernel, Address head_remap, int32_t heads) const {
        RowOrderArgs args{};
        args.lut = lut();
        args.kept = buffers_.kept;
        args.head_remap = pointer<const int32_t>(head_remap);
        args.order = buffers_.row_order;
        args.rows = problem_.batch * heads * problem_.blocks_q();
        args.heads_q = problem_.heads_q;
        args.launch_heads = heads;
        args.blocks_q = problem_.blocks_q();
        args.overhead = problem_.row_overhead();
        args.longest = args.overhead + problem_.blocks_k();
        args.xcds = call_.xcds;
        kernel.launch(args, args.classes(), kRowOrderThreads, call_.stream);
    }

    // Runs `heads` query heads: those listed at `head_remap`, or all of them if that is 0.
    void attention(const Kernel& kernel, Address head_remap, int32_t heads) const {
        AttentionArgs args{};
        describe_map(args);
        args.seq_k = problem_.seq_k;
        args.q = problem_.int8_qk ? packed(buffers_.q8, problem_.heads_q, problem_.seq_q)
                                  : call_.q.operand();
        args.k = problem_.int8_qk ? packed(buffers_.k8, problem_.heads_k, problem_.seq_k)
                                  : call_.k.operand();
        args.v = problem_.fp8_v
                     ? packed(buffers_.v8, problem_.heads_k, problem_.blocks_k() * problem_.block_n)
                     : call_.v.operand();
        args.out = call_.out.operand();
        args.lse = pointer<float>(call_.lse);
        args.lut = lut();
        args.map = buffers_.map;
        args.softcap = Softcap::of(call_.softcap, call_.scale);
        args.key_mask = pointer<const uint8_t>(call_.key_mask.address);
        args.key_mask_stride = call_.key_mask.strides[0];
        args.pv_thresholds = pointer<const float>(call_.pv_threshold.table);
        args.pv_threshold = call_.pv_threshold.value;
        args.head_remap = pointer<const int32_t>(head_remap);
        args.launch_heads = heads;
        args.k_scale = buffers_.k_scale;
        args.v_scale = buffers_.v_scale;
        args.batch = problem_.batch;
        args.pooled = pooled_keys();
        args.row_order = buffers_.row_order;
        args.xcds = call_.xcds;
        kernel.launch(args, attention_workgroups(args, problem_.block_m),
                      attention_threads(problem_.block_m), call_.stream);
    }

private:
    template <typename Args>
    void launch_waves(const Kernel& kernel, const Args& args, int64_t waves) const {
        constexpr int64_t kMostWaves = 32768; // of a ragged batch, where many may find no work
        if (ragged_) {
            launch_ragged(kernel, args, spread(std::min(waves, kMostWaves)), kWaveSize);
        } else {
            kernel.launch(args, waves, kWaveSize, call_.stream);
        }
    }

    template <typename Args>
    void launch_ragged(const Kernel& kernel, const Args& args, int64_t each,
                       int32_t threads) const {
        kernel.launch(RaggedArgs<Args>{args, *ragged_, uint32_t(each)},
                      each * problem_.ragged_blocks_q * problem_.heads_k, threads, call_.stream);
    }

    // What each long block and KV head of a ragged batch gets of so many workgroups.
    int64_t spread(int64_t workgroups) const {
        const int64_t shares = int64_t{problem_.ragged_blocks_q} * problem_.heads_k;
        return (workgroups + shares - 1) / shares;
    }

    int32_t group() const { return problem_.heads_q / problem_.heads_k; }

    // The fields on which the block-map kernel and the attention kernel must agree.
    template <typename Args>
    void describe_map(Args& args) const {
        args.q_scale = buffers_.q_scale;
        args.row_bias = buffers_.row_bias;
        args.heads_q = problem_.heads_q;
        args.heads_k = problem_.heads_k;
        args.seq_q = problem_.seq_q;
        args.min_offset = call_.min_offset;
        args.max_offset = call_.max_offset;
        args.scale = call_.scale;
    }

    BlockLut lut() const {
        const LutAddresses built{Address(buffers_.indices), Address(buffers_.counts)};
        return block_lut(problem_.given_lut ? call_.lut : built, call_.lut_strides);
    }

    KStatsArgs k_pool_args() const {
        KStatsArgs args{};
        args.k = call_.k.operand();
        args.key_bits = buffers_.key_bits;
        args.pooled = buffers_.pooled_k;
        args.heads_k = problem_.heads_k;
        args.keys = problem_.keys();
        return args;
    }

    VStatsArgs v_args() const {
        VStatsArgs args{};
        args.v = call_.v.operand();
        args.key_bits = buffers_.key_bits;
        args.heads_k = problem_.heads_k;
        args.keys = problem_.keys();
        return args;
    }

    SelectionRule selection_rule() const {
        SelectionRule rule{};
        rule.threshold = call_.threshold.per_head();
        rule.sim_threshold = call_.sim_threshold.per_head();
        rule.dense_tokens = pointer<const int32_t>(call_.dense_tokens);
        rule.dense_spans = call_.dense_spans;
        rule.kind = call_.rule;
        rule.attention_sink = call_.attention_sink;
        rule.keep_diagonal = call_.keep_diagonal;
        rule.diagonal = call_.diagonal;
        rule.before_diagonal = call_.causal ? 1 : 0;
        rule.round_up = call_.round_up;
        rule.exact_rows = call_.exact_rows;
        rule.least_kept = call_.least_kept;
        return rule;
    }

    PooledKeys pooled_keys() const {
        const Problem pooled = problem_.over_groups();
        const auto operand = [&](void* data, int64_t tokens) {
            return packed(data, pooled.heads_k, tokens);
        };
        return {pooled.int8_qk ? operand(buffers_.group_k8, pooled.seq_k)
                               : operand(buffers_.group_k, pooled.seq_k),
                pooled.fp8_v ? operand(buffers_.group_v8, pooled.blocks_k() * pooled.block_n)
                             : packed(buffers_.group_v, pooled.heads_k, pooled.seq_k,
                                      value_dim(pooled.head_dim)),
                buffers_.group_k_scale, buffers_.group_biases};
    }

    AttentionOperand packed(void* data, int64_t heads, int64_t tokens) const {
        return packed(data, heads, tokens, problem_.head_dim);
    }

    static AttentionOperand packed(void* data, int64_t heads, int64_t tokens, int64_t channels) {
        return {data, heads * tokens * channels, tokens * channels, channels};
    }

    Problem problem_;
    Arguments call_;
    Workspace buffers_;
    const LongRequests* ragged_;
};

} // namespace sparge::host
