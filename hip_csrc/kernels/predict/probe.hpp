// The true softmax mass that a few queries of each block give to each block of keys. It is the
// attention pipeline without V, on queries gathered from many blocks.
#pragma once

#include "kernels/predict/map_row.hpp"
#include "pipelines/kv_pipeline.hpp"
#include "pipelines/mask.hpp"
#include "pipelines/qk_gemm.hpp"
#include "pipelines/softmax.hpp"

namespace sparge::prediction {

template <typename T, index_t kHeadDim>
class ProbeKernel {
    using C = attention::Config<T, kHeadDim, kProbeRows * kProbedBlocks, attention::Traversal::vsa,
                                /*Masked=*/true, attention::PvSkip::none, attention::Quant::none,
                                /*Fill=*/false>;
    using Softmax = attention::OnlineSoftmax<C>;
    using Queries = typename attention::QkGemm<C>::A[C::kChannelPanels];

public:
    using Args = ProbeArgs;
    static constexpr index_t kThreads = kProbeThreads;
    static constexpr index_t kMinWavesPerSimd = 2;

    CK_TILE_DEVICE static void run(const Args& args) {
        const AttentionArgs& call = args.call;
        const Place place(args);
        const MapRow rows{place.first_block * args.block_m,
                          min((place.first_block + kProbedBlocks) * args.block_m, call.seq_q) - 1,
                          call.min_offset, call.max_offset,
                          RealKeys(args.key_bits, place.batch, call.seq_k)};
        const BlockRange range = rows.visible_range().split(place.split, args.num_splits);
        if (range.begin >= range.end || args.threshold.of(place.head) >= 1.0f) {
            return;
        }

        const index_t q_block = place.first_block + attention::lane_row() / kProbeRows;
        const index_t probe = attention::lane_row() % kProbeRows;
        const index_t query =
            min(q_block * args.block_m + (2 * probe + 1) * args.block_m / (2 * kProbeRows),
                call.seq_q - 1);
        const int64_t map_row = place.q_sequence * place.blocks_q + q_block;
        ProbeLse* const lse = args.lse + map_row * cdiv(call.seq_k, kBlockN);
        const bool stores = q_block < place.blocks_q && attention::lane_half() == 0;
        const attention::RowMask<C::kMasked> mask(call, place.batch, query);
        auto padding = mask;
        padding.lift_window();

        attention::KvPipeline<C, attention::NoLoader> kv_pipeline(
            call.k, call.v, call.seq_k, place.batch, place.kv_head, range.begin);
        Queries queries;
        gather(queries, call.q, place, query);
        kv_pipeline.drain();
        for (index_t block = range.begin; block < range.end; ++block) {
            const index_t next_block = block + 1 < range.end ? block + 1 : -1;
            typename Softmax::Panel scores[attention::kKeyPanels] = {};
            static_for<0, attention::KeyLoader<C>::kStages, 1>{}([&](auto stage) {
                attention::qk_gemm<C, stage>(
                    scores, queries, kv_pipeline.template acquire<stage>(block, {}, next_block));
            });
            attention::multiply(scores, call.scale * log2e_v<float>);
            const TokenSet real = rows.keys.of_block(block);
            if (!real.all()) {
                padding.apply_mask(scores, block, {real.low, real.high}, 0.0f);
            }
            // Before the window hides any, since the block's other queries may see that key.
            const bool finite = !attention::any_in_row(!is_finite(attention::lane_sum(scores)));
            if (!(real.all() && rows.covers(block))) {
                mask.apply_mask(scores, block, {real.low, real.high});
            }
            const float tile_lse = Softmax::log_sum_exp(scores);
            if (stores) {
                lse[block].of_row[probe] = finite ? tile_lse : kNan;
            }
            kv_pipeline.next_tile();
        }
        kv_pipeline.drain();
    }

private:
    struct Place {
        index_t blocks_q, split, first_block;
        int64_t q_sequence; // the index in a [B, Hq] table
        index_t batch, head, kv_head;

        CK_TILE_DEVICE explicit Place(const Args& args) {
            const uint32_t heads = args.call.heads_q;
            blocks_q = cdiv(args.call.seq_q, args.block_m);
            const uint32_t runs = cdiv(blocks_q, kProbedBlocks);
            const uint32_t sequence = blockIdx.x / args.num_splits / runs;
            split = blockIdx.x % args.num_splits;
            first_block = blockIdx.x / args.num_splits % runs * kProbedBlocks;
            q_sequence = sequence;
            batch = sequence / heads;
            head = sequence % heads;
            kv_head = head / (heads / args.call.heads_k);
        }
    };

    // The rows are not evenly strided where the last block is ragged, so no tile window fits them.
    CK_TILE_DEVICE static void gather(Queries& queries, const AttentionOperand& q,
                                      const Place& place, index_t query) {
        const T* own = token_of<T>(q, place.batch, place.head, query) +
                       attention::lane_half() * attention::kPerLane;
#pragma unroll
        for (index_t i = 0; i < C::kChannelPanels; ++i) {
            __builtin_memcpy(&queries[i].get_thread_buffer()[0],
                             __builtin_assume_aligned(own + i * attention::kPanel, 4),
                             attention::kPerLane * sizeof(T));
            tile_elementwise_inout([](T& element) { element = finite_or_zero(element); },
                                   queries[i]);
        }
    }
};

} // namespace sparge::prediction
