// The true softmax mass that a few queries of each block give to each block of keys. It is the
// attention pipeline without V, on queries gathered from many blocks.
#pragma once

#include "kernels/predict/map_row.hpp"
#include "kernels/predict/tile_mass.hpp"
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
    using Mass = TileMass<C, Pipeline::kKeySteps>;
    using Queries = attention::PackedPanel<T>[C::kChannelPanels];

public:
    using Args = ProbeArgs;
    static constexpr index_t kThreads = kProbeThreads;
    static constexpr index_t kMinWavesPerSimd = 3;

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
        const index_t query = probing_query(q_block, probe, args.block_m, call.seq_q);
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
            scores.factor[0] = call.scale * log2e_v<float>;
            Mass mass;
            const index_t next_block = block + 1 < range.end ? block + 1 : -1;
            pipeline.multiply_keys(
                scores.panels, queries, {block, next_block},
                [&](auto step, auto half) { mass.template behind<step, half>(scores); });
            attention::giving_way([&] {
                float tile_lse = mass.finish(scores);
                const TokenSet real = rows.keys.of_block(block);
                const index_t first = block * kBlockN - query, last = first + kBlockN - 1;
                const bool whole = first >= call.min_offset && last <= call.max_offset;
                const bool hidden = last < call.min_offset || first > call.max_offset;
                // Each row chooses for itself, so that none depends on the rest of its wave.
                const bool quick =
                    (whole | hidden) & (real.size() == kBlockN) & !__builtin_isnan(tile_lse);
                tile_lse = hidden ? -kInfinity : tile_lse;
                if (attention::any_lane(!quick)) [[unlikely]] {
                    const float exact = masked_lse(scores, mask, query, block, real);
                    tile_lse = quick ? tile_lse : exact;
                }
                if (stores) {
                    lse[block].of_row[probe] = tile_lse;
                }
            });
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

    // NaN if a real key's score is not finite.
    CK_TILE_DEVICE static float masked_lse(Scores& scores, const Mask& mask, index_t query,
                                           index_t block, TokenSet real) {
        scores.apply_factor();
        if (real.size() < kBlockN) {
            Mask::keep_only(scores, 0, 0, kBlockN, {real.low, real.high}, 0.0f);
        }
        // Before the window hides any, since the block's other queries may see that key.
        const bool finite = is_finite(Shape::across_row(scores.lane_sum(), Sum{}));
        mask.apply_mask(scores, 0, query, block, {real.low, real.high});
        const float lse = Mass::from_maximum(scores);
        return finite ? lse : kNan;
    }

    // The rows are not evenly strided where the last block is ragged, so no tile window fits them.
    // Prediction reads NaN and infinity as 0. Only a wave that has one pays for that.
    CK_TILE_DEVICE static void gather(Queries& queries, const AttentionOperand& q,
                                      const Place& place, index_t query) {
        const T* own = token_of<T>(q, place.batch, place.head, query) + Shape::first_column();
#pragma unroll
        for (index_t i = 0; i < C::kChannelPanels; ++i) {
            __builtin_memcpy(queries[i].words,
                             __builtin_assume_aligned(own + i * attention::kPanel, 4),
                             sizeof(queries[i].words));
        }
        uint32_t any = 0;
        for_each_word(queries, [&](int32_t word) { any |= signs_if_not_finite<T>(word); });
        if (attention::any_lane(any & kPairSigns)) [[unlikely]] {
            for_each_word(queries, [](int32_t& word) { word = finite_pair_or_zero<T>(word); });
        }
    }

    template <typename Visit>
    CK_TILE_DEVICE static void for_each_word(Queries& queries, Visit visit) {
#pragma unroll
        for (auto& panel : queries) {
#pragma unroll
            for (int32_t& word : panel.words) {
                visit(word);
            }
        }
    }
};

} // namespace sparge::prediction
