// The true softmax mass that a few queries of each block give to each block of keys. It is the
// attention pipeline without V, on queries gathered from many blocks.
#pragma once

#include <cfloat>

#include "kernels/predict/map_row.hpp"
#include "pipelines/kv_pipeline.hpp"
#include "pipelines/mask.hpp"

namespace sparge::prediction {

template <typename T, index_t kHeadDim, index_t kBlockN>
class ProbeKernel {
    using C = attention::Config<T, kHeadDim, kProbeRows * kProbedBlocks, kBlockN, /*MfmaSize=*/32,
                                attention::Traversal::vsa, /*Masked=*/true, attention::PvSkip::none,
                                attention::Quant::none, /*Fill=*/false>;
    using Shape = typename C::Shape;
    using Scores = attention::TileScores<C>;
    using Mask = attention::RowMask<C>;
    using Pipeline = attention::KvPipeline<C, attention::NoLoader>;
    using Queries = attention::PackedPanel<T>[C::kChannelPanels];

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
                          RealKeys(args.key_bits, place.batch, {call.seq_k, kBlockN})};
        const BlockRange range = rows.visible_range().split(place.split, args.num_splits);
        if (range.begin >= range.end || args.threshold.of(place.head) >= 1.0f) {
            return;
        }

        const index_t row = get_warp_id() * attention::kPanel + Shape::row(0);
        const index_t q_block = place.first_block + row / kProbeRows, probe = row % kProbeRows;
        const index_t query =
            min(q_block * args.block_m + (2 * probe + 1) * args.block_m / (2 * kProbeRows),
                call.seq_q - 1);
        const int64_t map_row = place.q_sequence * place.blocks_q + q_block;
        ProbeLse* const lse = args.lse + map_row * cdiv(call.seq_k, kBlockN);
        const bool stores = q_block < place.blocks_q && Shape::first_column() == 0;
        const Mask mask(call, place.batch);

        Pipeline pipeline(call.k, call.v, call.seq_k, place.batch, place.kv_head, range.begin);
        Queries queries;
        gather(queries, call.q, place, query);
        s_waitcnt<0>();
        pipeline.start();
        for (index_t block = range.begin; block < range.end; ++block) {
            Scores scores;
            const index_t next_block = block + 1 < range.end ? block + 1 : -1;
            pipeline.multiply_keys(scores.panels, queries, {block, next_block}, [](auto, auto) {});
            scores.factor[0] = call.scale * log2e_v<float>;
            scores.apply_factor();
            const TokenSet real = rows.keys.of_block(block);
            if (real.size() < kBlockN) {
                Mask::keep_only(scores, 0, 0, kBlockN, {real.low, real.high}, 0.0f);
            }
            // Before the window hides any, since the block's other queries may see that key.
            const bool finite = is_finite(Shape::across_row(scores.lane_sum(), Sum{}));
            if (!(real.size() == kBlockN && rows.covers(block))) {
                mask.apply_mask(scores, 0, query, block, {real.low, real.high});
            }
            const float tile_lse = log_sum_exp(scores);
            if (stores) {
                lse[block].of_row[probe] = finite ? tile_lse : kNan;
            }
        }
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

    CK_TILE_DEVICE static float log_sum_exp(Scores& scores) {
        scores.find_largest();
        const float origin[] = {fmaxf(Shape::across_row(scores.lane_max(0), Max{}), -FLT_MAX)};
        float own = 0;
#pragma unroll
        for (index_t i = 0; i < Scores::kElements; ++i) {
            own += __builtin_amdgcn_exp2f(scores[i] - origin[0]);
        }
        const float sum = Shape::across_row(own, Sum{});
        return (origin[0] + __builtin_amdgcn_logf(sum)) * float(M_LN2);
    }

    // The rows are not evenly strided where the last block is ragged, so no tile window fits them.
    CK_TILE_DEVICE static void gather(Queries& queries, const AttentionOperand& q,
                                      const Place& place, index_t query) {
        const T* own = token_of<T>(q, place.batch, place.head, query) + Shape::first_column();
#pragma unroll
        for (index_t i = 0; i < C::kChannelPanels; ++i) {
            T run[Shape::kRun];
            __builtin_memcpy(run, __builtin_assume_aligned(own + i * attention::kPanel, 4),
                             sizeof(run));
#pragma unroll
            for (T& element : run) {
                element = finite_or_zero(element);
            }
            __builtin_memcpy(queries[i].words, run, sizeof(run));
        }
    }
};

} // namespace sparge::prediction
