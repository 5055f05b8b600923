// One row of the block map: pool Q, score the K blocks, select, and write the map and the list.
// A quantising instance also writes the row's queries in int8 as it pools them.
#pragma once

#include "kernels/predict/block_lut.hpp"
#include "kernels/predict/need.hpp"
#include "kernels/predict/pooling.hpp"
#include "kernels/predict/quantising.hpp"
#include "kernels/predict/scoring.hpp"
#include "kernels/predict/selection.hpp"

namespace sparge::prediction {

template <typename T, index_t kHeadDim, bool kQuantises>
class BlockMapKernel : public WaveKernel<BlockMapArgs> {
public:
    static constexpr index_t kMinWavesPerSimd =
        kQuantises || kHeadDim > 128 ? 2 : 3; // room enough not to spill

    template <typename Source = StridedSource>
    CK_TILE_DEVICE static void run(const Args& args, uint32_t item = blockIdx.x,
                                   const Source& source = {}) {
        const Place place(args, item);
        const index_t first_query = place.block * args.block_m;
        const MapRow row{first_query, min(first_query + args.block_m, args.seq_q) - 1,
                         args.min_offset, args.max_offset,
                         RealKeys(args.key_bits, place.batch, args.keys, source.first_real)};

        const float sim_threshold = args.rule.sim_threshold.of(place.head);
        bool selects =
            !args.block_mask.data && args.rule.threshold.of(place.head) < 1.0f &&
            !meets_dense_tokens(args.rule, args.seq_q, row.first_query, row.last_query) &&
            !holds_last_queries(args.rule, row, args.seq_q);
        if ((selects && (!args.probe_lse || sim_threshold >= 0.0f)) || kQuantises) {
            const auto q = pool_queries(args, place, row, selects && sim_threshold >= 0.0f);
            selects = selects && q.similarity > sim_threshold;
            if (selects && !args.probe_lse) {
                score_by_means<Slice>(q.mean, args.pooled_k + place.key_offset * kHeadDim,
                                      row.visible_range(), args.scores + place.map_offset);
            }
        }

        TileCounts counts;
        float pooled_mass = 0.0f;
        if (selects && args.probe_lse) {
            const float lse = score_by_probe(args.probe_lse + place.map_offset, row.visible_range(),
                                             args.scores + place.map_offset);
            selects =
                args.rule.kind != Rule::fidelity || !is_flat(args.scores + place.map_offset, row);
            if (selects && args.group_spreads) {
                pooled_mass = score_by_need(args, place, row, lse);
            }
        }
        if (selects) {
            counts = select(args, place, row, pooled_mass);
        }
        if (!selects ||
            (args.rule.round_up && counts.visible - counts.kept <= 2 + counts.visible / 8)) {
            counts = take_given(args, place, row);
        }
        if (args.kept && lane() == 0) {
            args.kept[item] = counts.kept;
        }
        if (args.counts) {
            publish_to_wave(); // the list overwrites the scores of other lanes
            write_lut(args.map + place.map_offset, row.visible_range(), counts.full,
                      args.indices + place.map_offset, args.counts + 3 * int64_t{item});
        }
    }

private:
    using Slice = WaveTile<kHeadDim>;
    using Block = TokenBlock<Slice, StridedTokens<T>>;
    using PerChannel = typename Slice::PerChannel;
    using PerRow = typename Slice::PerRow;

    // Where this workgroup's row lies.
    struct Place {
        uint32_t batch, head, block;
        int64_t q_sequence; // the index in a [B, Hq] table
        int64_t k_sequence; // of the KV head, in a [B, Hk] table
        int64_t map_offset; // in a [B, Hq, Nq, Nk] table
        int64_t key_offset; // of the KV head, in a [B, Hk, Nk] table

        CK_TILE_DEVICE Place(const Args& args, uint32_t item) {
            const uint32_t blocks_q = uint32_t(args.seq_q + args.block_m - 1) / args.block_m;
            const int64_t blocks_k = args.keys.blocks();
            const uint32_t sequence = item / blocks_q;
            batch = sequence / args.heads_q;
            head = sequence % args.heads_q;
            block = item % blocks_q;
            q_sequence = sequence;
            k_sequence = sequence / (uint32_t(args.heads_q) / args.heads_k);
            map_offset = item * blocks_k;
            key_offset = k_sequence * blocks_k;
        }
    };

    CK_TILE_DEVICE static auto pool_queries(const Args& args, const Place& place, const MapRow& row,
                                            bool with_similarity) {
        const index_t rows = row.last_query - row.first_query + 1;
        const Block queries({args.q, place.batch, place.head, row.first_query}, rows);
        const auto k_centre =
            kQuantises && args.k_centre
                ? Slice::load_channels(args.k_centre + place.k_sequence * kHeadDim)
                : filled<PerChannel>(0.0f);
        const auto stats = pool(queries, with_similarity, [&](index_t start, const auto& values) {
            if constexpr (kQuantises) {
                const int64_t token = place.q_sequence * args.seq_q + row.first_query + start;
                quantise(args, token, rows - start, values);
                if (args.k_centre) {
                    // What centring K takes from each score of the row, which lse gives back.
                    Slice::store_rows(args.row_bias + token, rows - start,
                                      Slice::dot_rows(values, k_centre));
                }
            }
        });
        // Prediction reads NaN and infinity as 0. Only a block that has one pays for that.
        return all_finite(stats.mean)
                   ? stats
                   : pool(FinitePart<Block>{queries}, with_similarity, [](index_t, const auto&) {});
    }

    template <typename Values>
    CK_TILE_DEVICE static void quantise(const Args& args, int64_t token, index_t rows,
                                        const Values& values) {
        const auto rotated = rotate<Slice>(values);
        // The rotation spreads a NaN over its row, whose scale then carries it to the scores.
        auto scales = filled<PerRow>(kNan);
        block_tile_reduce(scales, rotated, sequence<1>{}, AbsMax{});
        Slice::reduce_rows(scales, Max{});
        tile_elementwise_inout([](float& scale) { scale *= 1.0f / kInt8Max; }, scales);
        store_int8<Slice>(args.q8 + token * kHeadDim, rows, rotated, scales);
        // Q's scale also undoes the gain of the two rotations.
        tile_elementwise_inout([](float& scale) { scale *= 1.0f / kHeadDim; }, scales);
        Slice::store_rows(args.q_scale + token, rows, scales);
    }

    CK_TILE_DEVICE static float score_by_need(const Args& args, const Place& place,
                                              const MapRow& row, float lse) {
        const index_t query = min(
            row.first_query + lane() % kSurveyRows * (args.block_m / kSurveyRows), row.last_query);
        const int64_t first_group = place.k_sequence * count_groups(args.keys.seq_k);
        const Need<T, kHeadDim> need(token_of<T>(args.q, place.batch, place.head, query),
                                     static_cast<const T*>(args.group_k) + first_group * kHeadDim,
                                     args.group_biases + first_group,
                                     args.group_spreads + first_group, row, args.scale);
        return need.rescore(args.scores + place.map_offset, lse);
    }

    // This and `select` write the row of the map. Without a block mask, the row is dense.
    CK_TILE_DEVICE static TileCounts take_given(const Args& args, const Place& place,
                                                const MapRow& row) {
        const BlockMask& block_mask = args.block_mask;
        const int64_t offset = place.batch * block_mask.batch_stride +
                               place.head * block_mask.head_stride +
                               place.block * block_mask.row_stride;
        return write_map(row, args.map + place.map_offset, args.fills, [&](index_t block) {
            return row.visible_range().contains(block) &&
                   (!block_mask.data ||
                    block_mask.data[offset + block * block_mask.column_stride] != 0);
        });
    }

    CK_TILE_DEVICE static TileCounts select(const Args& args, const Place& place, const MapRow& row,
                                            float pooled_mass) {
        const SelectionRule& rule = args.rule;
        const float sim_threshold = rule.sim_threshold.of(place.head);
        const auto is_similar = [&](index_t block) {
            return sim_threshold < 0.0f ||
                   args.k_similarity[place.key_offset + block] > sim_threshold;
        };
        index_t visible = 0;
        bool spoilt = false; // a key that is not finite must show, so the row drops nothing
        float* const scores = args.scores + place.map_offset;
        const Selector selector(scores, row.visible_range(), [&](index_t block) {
            const bool seen = row.kind(block) != kDropped;
            visible += count_votes(ballot(seen));
            spoilt |= ballot(seen && !is_finite(scores[block])) != 0;
            return seen && is_similar(block);
        });
        const float threshold = rule.threshold.of(place.head);
        const float unit = 2.0f * __builtin_amdgcn_sqrtf(kProbeRows * pooled_mass);
        const index_t wanted =
            rule.kind == Rule::fidelity
                ? max(selector.count_above((1.0f - threshold) * unit / visible), rule.least_kept)
                : index_t(threshold * visible);
        // In a scalar register, so that the search branches as a wave.
        const index_t count = __builtin_amdgcn_readfirstlane(wanted);
        Cutoff cutoff = rule.kind == Rule::cdf
                            ? selector.cdf(threshold, args.probe_lse ? 1.0f : args.scale)
                            : selector.top_k(count);
        return write_map(row, args.map + place.map_offset, args.fills, [&](index_t block) {
            const bool selected = cutoff.admits(selector.score(block));
            return row.visible_range().contains(block) &&
                   (selected || spoilt || !is_similar(block) || is_forced(rule, row, block));
        });
    }
};

} // namespace sparge::prediction
