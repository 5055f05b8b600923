// Runs a prediction kernel on each long request of a ragged batch, as on a call of its own.
#pragma once

#include "kernels/predict/request_source.hpp"

namespace sparge::prediction {

// Narrows a kernel's arguments to one request, as they are for one of its KV heads. `narrow`
// returns the number of workgroups that such a call has for each KV head. What a ragged batch
// cannot ask for is set to null, which removes its code.
class RequestView {
public:
    CK_TILE_DEVICE RequestView(const LongRequests& batch, const RequestSource& source, int32_t head,
                               index_t head_dim, uint32_t workgroups)
        : batch_(batch), request_(source.request), key_scale_(source.key_scale(head)),
          head_dim_(head_dim), workgroups_(workgroups),
          heads_before_(int64_t{request_.slot} * batch.heads_k),
          blocks_before_(heads_before_ * batch.most_blocks_k),
          groups_before_(heads_before_ * batch.most_groups) {}

    CK_TILE_DEVICE uint32_t narrow(KStatsArgs& args) const {
        narrow_keys(args);
        advance(args.centre, heads_before_ * head_dim_);
        advance(args.pooled, blocks_before_ * head_dim_);
        advance(args.similarity, blocks_before_);
        return args.keys.blocks();
    }

    CK_TILE_DEVICE uint32_t narrow(KMeanArgs& args) const {
        narrow_keys(args);
        advance(args.pooled, blocks_before_ * head_dim_);
        advance(args.centre, heads_before_ * head_dim_);
        return 1;
    }

    CK_TILE_DEVICE uint32_t narrow(MeanQueryArgs& args) const {
        narrow_queries(args);
        advance(args.mean_query, heads_before_ * head_dim_);
        args.deviation = nullptr;
        return 1;
    }

    CK_TILE_DEVICE uint32_t narrow(GroupsArgs& args) const {
        narrow_keys(args);
        advance(args.mean_query, heads_before_ * head_dim_);
        args.query_deviation = args.spreads = nullptr;
        advance(args.centre, heads_before_ * head_dim_);
        advance_elements(args.pooled_k, groups_before_ * head_dim_);
        advance_elements(args.pooled_v, groups_before_ * value_dim(head_dim_));
        advance(args.biases, groups_before_);
        return count_groups(request_.seq_k);
    }

    CK_TILE_DEVICE uint32_t narrow(ProbeArgs& args) const {
        AttentionArgs& call = args.call;
        narrow_queries(call);
        narrow_window(call);
        call.seq_k = request_.seq_k;
        call.softcap = amd_wave_read_first_lane(Softcap::of_ratio(batch_.softcap / call.scale));
        args.key_bits = nullptr;
        args.block_m = kVarlenBlock;
        args.lse += rows_before(call) * batch_.most_blocks_k;
        const uint32_t runs =
            uint32_t(call.heads_q) / call.heads_k / args.shared_heads * args.runs();
        args.split_keys(workgroups_ / runs);
        return runs * args.num_splits;
    }

    CK_TILE_DEVICE uint32_t narrow(BlockMapArgs& args) const {
        narrow_queries(args);
        narrow_keys(args);
        narrow_window(args);
        args.block_m = kVarlenBlock;
        args.block_mask.data = nullptr;
        args.kept = nullptr;
        args.rule.diagonal = request_.seq_k - request_.seq_q;
        const int64_t cells_before = rows_before(args) * batch_.most_blocks_k;
        advance(args.probe_lse, cells_before);
        args.scores += cells_before;
        args.map += cells_before;
        args.indices += cells_before;
        args.counts += 3 * rows_before(args);
        args.pooled_k += blocks_before_ * head_dim_;
        args.k_similarity += blocks_before_;
        args.group_spreads = nullptr;
        return uint32_t(args.heads_q) / args.heads_k * cdiv(request_.seq_q, kVarlenBlock);
    }

private:
    // An absent table stays so.
    template <typename T>
    CK_TILE_DEVICE static void advance(T*& table, int64_t count) {
        table = table ? table + count : nullptr;
    }

    // Of 16 bits.
    template <typename Void>
    CK_TILE_DEVICE static void advance_elements(Void*& table, int64_t count) {
        table = (uint16_t*)table + count;
    }

    template <typename Args>
    CK_TILE_DEVICE void narrow_queries(Args& args) const {
        advance_elements(args.q.data, request_.first_query * args.q.token_stride);
        args.seq_q = request_.seq_q;
        args.scale *= key_scale_;
    }

    template <typename Args>
    CK_TILE_DEVICE void narrow_keys(Args& args) const {
        args.keys = {request_.seq_k, kVarlenBlock};
        args.key_bits = nullptr;
    }

    template <typename Args>
    CK_TILE_DEVICE void narrow_window(Args& args) const {
        args.min_offset = request_.min_offset;
        args.max_offset = request_.max_offset;
    }

    template <typename Args>
    CK_TILE_DEVICE int64_t rows_before(const Args& args) const {
        return int64_t{request_.first_long_block} * args.heads_q;
    }

    const LongRequests& batch_;
    const VarlenRequest& request_;
    float key_scale_;
    index_t head_dim_;
    uint32_t workgroups_;                                  // that the request has for each KV head
    int64_t heads_before_, blocks_before_, groups_before_; // in the tables of K
};

// The host does not know the requests' own grids, so each gets workgroups by its share of the
// queries. If those are too few, each takes several turns. The probe splits its keys to fit
// instead.
template <typename Kernel, index_t kHeadDim>
struct Ragged {
    using Args = RaggedArgs<typename Kernel::Args>;
    static constexpr index_t kThreads = Kernel::kThreads;
    static constexpr index_t kMinWavesPerSimd = Kernel::kMinWavesPerSimd;

    CK_TILE_DEVICE static void run(const Args& args) {
        const LongRequests& batch = args.batch;
        const uint32_t block = blockIdx.x / args.each / batch.heads_k;
        const uint32_t head = blockIdx.x / args.each % batch.heads_k;
        const int32_t number = attention::load_uniform(batch.long_blocks + block);
        if (number < 0) {
            return;
        }
        const VarlenRequest request = attention::load_uniform_record(batch.requests + number);
        const RequestSource source{batch.cache, Fp8(batch.cache_format), number, request,
                                   request.first_seen_key()};
        typename Kernel::Args call = args.call;
        const uint32_t workgroups = cdiv(request.seq_q, kVarlenBlock) * args.each;
        const uint32_t own =
            (block - request.first_long_block) * args.each + blockIdx.x % args.each;
        const uint32_t items = RequestView(batch, source, head, kHeadDim, workgroups).narrow(call);
#pragma nounroll
        for (uint32_t item = own; item < items; item += workgroups) {
            Kernel::run(call, head * items + item, source);
            if constexpr (kThreads > kWaveSize) {
                break;
            }
        }
    }
};

} // namespace sparge::prediction
