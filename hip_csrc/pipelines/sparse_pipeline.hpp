// Attention of one Q block over its kept tiles, and then over the pooled ones. Q stays in
// registers, and the softmax runs behind the MFMAs of both products.
#pragma once

#include "pipelines/block_iterator.hpp"
#include "pipelines/entry_mask.hpp"
#include "pipelines/fill.hpp"
#include "pipelines/kv_pipeline.hpp"
#include "pipelines/mask.hpp"
#include "pipelines/pv_skip.hpp"
#include "pipelines/scheduler.hpp"
#include "pipelines/softmax.hpp"
#include "pipelines/softmax_order.hpp"
#include "pipelines/tile_cap.hpp"

namespace sparge::attention {

template <class C>
class SparsePipeline {
    using Shape = typename C::Shape;
    using Pipeline = KvPipeline<C>;
    using Scores = TileScores<C>;
    using Weights = TileWeights<C>;

    // The early weights are computed behind Q K^T, in the hope that the softmax's origin holds, and
    // again if it does not. With fp8 it never does. The late ones are computed behind P V.
    static constexpr int kEarly = (C::kInt8 ? 1 : C::kKeyPanels / 2) * kPerLane;
    using Early = WeightRun<C, 0, kEarly>;
    using Late = WeightRun<C, kEarly, Scores::kElements>;

    // Most tiles may have an element mask, so those get a loop that masks behind the MFMAs.
    static constexpr bool kElementMasks = C::kElementMasks != ElementMasks::none;

public:
    CK_TILE_DEVICE explicit SparsePipeline(const AttentionArgs& args)
        : args_(args), blocks_q_(ck::integer_divide_ceil(args.seq_q, C::kBlockM)),
          blocks_k_(ck::integer_divide_ceil(args.seq_k, C::kBlockN)),
          work_(WorkTile::schedule(args, blocks_q_)),
          first_query_(work_.q_block * C::kBlockM + ck::get_warp_id() * kPanel),
          iterator_(args, work_, map_row(), blocks_k_), tile_{iterator_.next()},
          kv_pipeline_(args.k, args.v, args.seq_k, work_.batch, work_.kv_head, tile_.block),
          fill_(args, key_head(), map_row(), blocks_k_), mask_(args, work_.batch),
          vote_(args, work_.head, first_query_),
          key_scales_(args.k_scale + key_head() * blocks_k_) {}

    CK_TILE_DEVICE void run() {
        giving_way([&] { load_queries(); });
#pragma unroll
        for (int row = 0; row < Shape::kRows; ++row) { // full tiles come first
            softmax_.note_keys(row, tile_.block >= 0 && !iterator_.masked());
        }
#pragma nounroll
        do {
            // Were Q still in flight, the compiler would wait for it in the loop, on every tile.
            ck::s_waitcnt<0>();
            kv_pipeline_.start();
            if constexpr (kElementMasks) {
                while (!iterator_.masked()) {
                    attend<NoEntryMask>();
                    tile_.block = tile_.next_block;
                }
            }
            while (tile_.block >= 0) {
                attend<std::conditional_t<kElementMasks, EntryMask<C>, NoEntryMask>>();
                tile_.block = tile_.next_block;
            }
        } while (C::kFill && start_filling());
        giving_way([&] { store(); });
    }

private:
    template <class Entry>
    CK_TILE_DEVICE void attend() {
        const bool pooled = C::kFill && fill_.started();
        const bool masked = !kElementMasks && (pooled || iterator_.masked());
        Entry entry(args_.lut, iterator_, first_query_);
        const uint32_t filled = fill_.filled();
        tile_.real = {};
        if (__builtin_expect(pooled, 0)) {
            tile_.next_block = fill_.next();
        } else {
            if (Entry::kHides || __builtin_expect(masked, 0)) {
                tile_.real = mask_.real_keys(tile_.block);
            }
            tile_.next_block = iterator_.next();
        }

        Scores scores;
        Weights weights;
        score(scores, weights, entry);
        if (__builtin_expect(masked | softmax_.exceeds(scores), 0)) {
            giving_way([&] {
                adjust(scores, masked, pooled, filled);
                if constexpr (!C::kFp8) {
                    if (softmax_.exceeds(scores)) {
                        softmax_.rescale(scores, output_);
                    }
                    Early::all(weights, scores, softmax_.origin());
                }
            });
        }
        if (vote_.needs(scores, pooled, [&] { return holds_nan(scores, weights); })) {
            accumulate(scores, weights);
        } else {
            kv_pipeline_.skip_values(tile_);
        }
    }

    // Q K^T. Each panel's maximum, and the early weights, go behind the panels that follow.
    template <class Entry>
    CK_TILE_DEVICE void score(Scores& scores, Weights& weights, Entry& entry) {
        constexpr int kSteps = Pipeline::kKeySteps;
        using Order = ScoreOrder<C, kSteps, C::kFp8 ? 0 : kEarly>;
        const float key_scale = C::kInt8 ? load_uniform(key_scales_ + uint32_t(tile_.block)) : 1;
#pragma unroll
        for (float& factor : scores.factor) {
            factor = scale_ * key_scale;
        }
        typename Pipeline::QkGemm::Sums products[C::kKeyPanels];
        TileCap<C> cap(args_.softcap);
        const auto admit = [&]<int Begin, int End>() {
            cap.template apply<Begin, End>(products);
            entry.template hide<Begin, End>(products);
            scores.template admit<Begin, End>(products);
        };
        kv_pipeline_.multiply_keys(products, queries_, tile_, [&](auto step, auto half) {
            if constexpr (half == 1) {
                entry.template behind<step, Order::kFirst>(mask_, tile_, softmax_);
                admit.template operator()<Order::admitted(step), Order::admitted(step + 1)>();
            }
            Early::template beats<typename Order::Beats, step, half>(weights, scores,
                                                                     softmax_.origin());
        });
        admit.template operator()<Order::admitted(kSteps), Scores::kElements>();
    }

    // The long way to a tile's scores.
    CK_TILE_DEVICE void adjust(Scores& scores, bool masked, bool pooled, uint32_t filled) {
        if (pooled) {
            const auto biases = fill_.biases(tile_.block, filled);
            scores.apply_factor();
            fill_.add_fill_bias(scores, biases);
        } else {
            scores.apply_factor(
                [&](int row) { return C::kFp8 || masked || softmax_.row_exceeds(scores, row); });
            if (masked) {
#pragma unroll
                for (int row = 0; row < Shape::kRows; ++row) {
                    const int query = first_query_ + Shape::row(row, fresh_thread());
                    softmax_.note_keys(
                        row, mask_.apply_mask(scores, row, query, tile_.block, tile_.real));
                }
            }
        }
        scores.find_largest();
    }

    // The sum of the early weights already shows a NaN among those.
    static CK_TILE_DEVICE bool holds_nan(const Scores& scores, const Weights& weights) {
        float sum = scores.lane_sum(C::kFp8 ? 0 : kEarly);
#pragma unroll
        for (int row = 0; !C::kFp8 && row < Shape::kRows; ++row) {
            sum += weights.sums[row];
        }
        return __builtin_isnan(sum);
    }

    // P V. The late weights go behind the panels before them.
    CK_TILE_DEVICE void accumulate(const Scores& scores, Weights& weights) {
        if constexpr (C::kFp8) {
            giving_way([&] {
                softmax_.rescale(scores, output_);
                Early::all(weights, scores, softmax_.origin());
            });
        }
        __builtin_amdgcn_s_setprio(2);
        using Beats = typename ValueOrder<C, Pipeline::kValueSteps, kEarly>::Beats;
        typename SkipVote<C>::Maxima maxima;
        kv_pipeline_.multiply_values(output_, weights.panels, tile_, [&](auto step, auto half) {
            Late::template beats<Beats, step, half>(weights, scores, softmax_.origin());
            if constexpr (C::kPvSkip != PvSkip::none && half == 1) {
                if constexpr (step == Pipeline::kValueSteps - 4) {
                    maxima = vote_.exchange(scores);
                } else if constexpr (step == Pipeline::kValueSteps - 1) {
                    vote_.include(maxima);
                }
            }
        });
        softmax_.add(weights);
        __builtin_amdgcn_s_setprio(1);
    }

    // Turns from the kept tiles to the pooled ones. False if none is left to visit.
    CK_TILE_DEVICE bool start_filling() {
        tile_.block = fill_.next();
        if (tile_.block < 0) {
            return false;
        }
        const int groups = count_groups(args_.seq_k);
        key_scales_ =
            args_.pooled.k_scale + key_head() * ck::integer_divide_ceil(groups, C::kBlockN);
        kv_pipeline_ = Pipeline(args_.pooled.k, args_.pooled.v, groups, work_.batch, work_.kv_head,
                                tile_.block, fresh_thread());
        lds_barrier(); // other waves may still be reading the slots
        return true;
    }

    CK_TILE_DEVICE int64_t map_row() const { return query_head() * blocks_q_ + work_.q_block; }
    CK_TILE_DEVICE int64_t query_head() const {
        return int64_t{work_.batch} * args_.heads_q + work_.head;
    }
    CK_TILE_DEVICE int64_t key_head() const {
        return int64_t{work_.batch} * args_.heads_k + work_.kv_head;
    }

    // This wave's rows of Q or of the output.
    template <class T>
    CK_TILE_DEVICE Rows own_rows(const AttentionOperand& operand) const {
        const Blocks<T, kPanel, C::kHeadDim> blocks(operand, work_.batch, work_.head, args_.seq_q);
        return blocks[first_query_ < args_.seq_q ? uint32_t(first_query_) / kPanel : -1];
    }

    CK_TILE_DEVICE void load_queries() {
        using T = typename C::QkElement;
        const Rows rows = own_rows<T>(args_.q);
#pragma unroll
        for (int panel = 0; panel < C::kChannelPanels; ++panel) {
#pragma unroll
            for (int i = 0; i < kPerLane; i += 16 / sizeof(T)) {
                const int column = panel * kPanel + Shape::first_column() + i % Shape::kRun;
                const Words<4> words =
                    rows.load<4>(Shape::row(i / Shape::kRun) * rows.pitch + column * sizeof(T));
                __builtin_memcpy(&queries_[panel].words[i * sizeof(T) / 4], &words, sizeof(words));
            }
        }
        scale_ = args_.scale * float(M_LOG2E);
        if constexpr (C::kInt8) {
            const int query = ck::min(first_query_ + Shape::row(0), args_.seq_q - 1);
            scale_ *= args_.q_scale[query_head() * args_.seq_q + query];
        }
    }

    CK_TILE_DEVICE void store() {
        typename Shape::PerRow lse;
        softmax_.finish(output_, lse);
        const uint32_t thread = fresh_thread();
        if constexpr (C::kFp8) {
            const float* scales = args_.v_scale + key_head() * C::kHeadDim;
#pragma unroll
            for (int panel = 0; panel < C::kChannelPanels; ++panel) {
                const float* own = scales + panel * kPanel + Shape::first_column(thread);
                output_[panel].update([&](float x, int i) { return x * own[i]; });
            }
        }
#pragma unroll
        for (int row = 0; row < Shape::kRows; ++row) {
            if (const int query = first_query_ + Shape::row(row, thread); query < args_.seq_q) {
                store_lse(query, lse[row], thread);
                store_row(row, thread);
            }
        }
    }

    CK_TILE_DEVICE void store_lse(int query, float lse, uint32_t thread) const {
        const int64_t token = query_head() * args_.seq_q + query;
        if (C::kInt8 && args_.row_bias && lse != -INFINITY) {
            lse += args_.scale * args_.row_bias[token];
            lse = __builtin_isfinite(lse) ? lse : NAN; // an infinity would pass for an empty row
        }
        if (Shape::first_column(thread) == 0) {
            args_.lse[token] = lse;
        }
    }

    CK_TILE_DEVICE void store_row(int row, uint32_t thread) const {
        using T = typename C::Element;
        const Rows rows = own_rows<T>(args_.out);
        const int start = Shape::row(row, thread) * rows.pitch + Shape::first_column(thread) * 2;
#pragma unroll
        for (int panel = 0; panel < C::kChannelPanels; ++panel) {
#pragma unroll
            for (int column = 0; column < Shape::kRun; column += 8) {
                Words<4> words;
#pragma unroll
                for (int word = 0; word < 4; ++word) {
                    const int i = row * Shape::kRun + column + 2 * word;
                    words[word] = round_pair<T>(output_[panel][i], output_[panel][i + 1]);
                }
                rows.store(start + (panel * kPanel + column) * sizeof(T), words);
            }
        }
    }

    const AttentionArgs& args_;
    const int blocks_q_;
    const int blocks_k_;
    const WorkTile work_;
    const int first_query_; // of this wave
    BlockIterator<C> iterator_;
    TileCursor tile_;
    Pipeline kv_pipeline_;
    FillIterator<C> fill_;
    RowMask<C> mask_;
    SkipVote<C> vote_;
    const float* key_scales_; // of int8 tiles
    OnlineSoftmax<C> softmax_;
    float scale_; // from a product to a score
    PackedPanel<typename C::QkElement> queries_[C::kChannelPanels];
    Panel<float, Shape> output_[C::kChannelPanels] = {};
};

} // namespace sparge::attention
