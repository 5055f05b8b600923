// The true softmax mass that a few queries of each block give to each block of keys. It is the
// attention pipeline without V, on queries gathered from many blocks.
#pragma once

#include "kernels/predict/map_row.hpp"
#include "kernels/predict/strided_source.hpp"
#include "kernels/predict/tile_mass.hpp"
#include "pipelines/kv_pipeline.hpp"
#include "pipelines/mask.hpp"
#include "pipelines/paged_loader.hpp"
#include "pipelines/tile_cap.hpp"

namespace sparge::prediction {

// The last two choices are for a request of a ragged batch.
template <typename T, index_t kHeadDim, index_t kBlockN,
          attention::Fp8 kCache = attention::Fp8::none, bool kCapped = false>
class ProbeKernel {
    using C = attention::Config<T, kHeadDim, kProbeRows * kProbedBlocks, kBlockN, /*MfmaSize=*/32,
                                attention::Traversal::vsa, /*Masked=*/true, attention::PvSkip::none,
                                attention::Quant::none, /*Fill=*/false,
                                attention::ElementMasks::none, kCapped>;
    using Shape = typename C::Shape;
    using Scores = attention::TileScores<C>;
    using Mask = attention::RowMask<C>;
    static constexpr index_t kSteps = attention::KvPipeline<C, attention::NoLoader>::kKeySteps;
    using Mass = TileMass<C, kSteps>;
    using Queries = attention::PackedPanel<T>[C::kChannelPanels];

public:
    using Args = ProbeArgs;
    static constexpr index_t kThreads = kProbeThreads;
    static constexpr index_t kMinWavesPerSimd = kHeadDim > 128 || kCapped ? 2 : 3;

    template <typename Source = StridedSource>
    CK_TILE_DEVICE static void run(const Args& args, uint32_t item = blockIdx.x,
                                   const Source& source = {}) {
        const AttentionArgs& call = args.call;
        const Place place(args, item);
        const uint32_t shared = args.shared_heads;
        const index_t first_block = place.first_row / shared;
        const index_t last_block = (place.first_row + kProbedBlocks - 1) / shared;
        const MapRow rows{
            first_block * args.block_m, min((last_block + 1) * args.block_m, call.seq_q) - 1,
            call.min_offset, call.max_offset,
            RealKeys(args.key_bits, place.batch, {call.seq_k, kBlockN}, source.first_real)};
        const BlockRange range = rows.visible_range().split(place.split, args.num_splits);
        if (range.begin >= range.end || !any_head_selects(args, place)) {
            return;
        }

        const index_t row = get_warp_id() * attention::kPanel + Shape::row(0);
        const uint32_t own = place.first_row + row / kProbeRows, probe = row % kProbeRows;
        const index_t q_block = own / shared, head = place.first_head + own % shared;
        const index_t query = probing_query(q_block, probe, args.block_m, call.seq_q);
        const index_t blocks_q = args.blocks_q();
        const int64_t map_row = (int64_t{place.batch} * call.heads_q + head) * blocks_q + q_block;
        ProbeLse* const lse = args.lse + map_row * cdiv(call.seq_k, kBlockN);
        const bool stores = q_block < blocks_q && Shape::first_column() == 0;
        const Mask mask(call, place.batch);

        auto pipeline = pipeline_of(source, call, place, range.begin);
        Queries queries;
        gather(queries, token_of<T>(call.q, place.batch, head, query));
        s_waitcnt<0>();
        pipeline.start();
        for (index_t block = range.begin; block < range.end; ++block) {
            Scores scores;
            scores.factor[0] = call.scale * log2e_v<float>;
            Mass mass;
            const index_t next_block = block + 1 < range.end ? block + 1 : -1;
            pipeline.multiply_keys(scores.panels, queries, {block, next_block},
                                   [&](auto step, auto half) {
                                       if constexpr (!kCapped) {
                                           mass.template behind<step, half>(scores);
                                       }
                                   });
            if constexpr (kCapped) {
                attention::TileCap<C> cap(call.softcap);
                static_for<0, Scores::kElements, 1>{}(
                    [&](auto i) { cap.template apply<i, i + 1>(scores.panels); });
                static_for<0, 2 * kSteps, 1>{}(
                    [&](auto i) { mass.template behind<i / 2, i % 2>(scores); });
            }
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
    // A set's rows of the map are counted Q block by Q block.
    struct Place {
        index_t split, first_row;
        index_t batch, first_head, kv_head;

        CK_TILE_DEVICE Place(const Args& args, uint32_t item) {
            const uint32_t heads = args.call.heads_q, runs = args.runs();
            const uint32_t sequence = item / args.num_splits / runs * args.shared_heads;
            split = item % args.num_splits;
            first_row = item / args.num_splits % runs * kProbedBlocks;
            batch = sequence / heads;
            first_head = sequence % heads;
            kv_head = first_head / (heads / args.call.heads_k);
        }
    };

    CK_TILE_DEVICE static bool any_head_selects(const Args& args, const Place& place) {
#pragma nounroll
        for (uint32_t i = 0; i < args.shared_heads; ++i) {
            if (args.threshold.of(place.first_head + i) < 1.0f) {
                return true;
            }
        }
        return false;
    }

    template <typename Source>
    CK_TILE_DEVICE static auto pipeline_of(const Source& source, const AttentionArgs& call,
                                           const Place& place, index_t block) {
        if constexpr (std::is_same_v<Source, StridedSource>) {
            return attention::KvPipeline<C, attention::NoLoader>(call.k, call.v, call.seq_k,
                                                                 place.batch, place.kv_head, block);
        } else {
            return attention::paged_pipeline<C, kCache, /*WithValues=*/false>(
                source.cache, source.request, source.number, place.kv_head, block);
        }
    }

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
    CK_TILE_DEVICE static void gather(Queries& queries, const T* query) {
        const T* own = query + Shape::first_column();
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
