// Attention of one Q block over its kept tiles, and then over the pooled ones. Q stays in
// registers, and the softmax runs behind the MFMAs of both products.
#pragma once

#include "pipelines/entry_mask.hpp"
#include "pipelines/fill.hpp"
#include "pipelines/kv_pipeline.hpp"
#include "pipelines/mask.hpp"
#include "pipelines/pv_skip.hpp"
#include "pipelines/softmax.hpp"
#include "pipelines/softmax_order.hpp"
#include "pipelines/tile_cap.hpp"

namespace sparge::attention {

// A `Job` says which rows these are, and where their operands lie: see block_job.hpp.
template <class C, class Job>
class SparsePipeline {
    using Shape = typename C::Shape;
    using Pipeline = typename Job::Pipeline;
    using Scores = TileScores<C>;
    using Weights = TileWeights<C>;

    // The early weights are computed behind Q K^T, in the hope that the softmax's origin holds, and
    // again if it does not. With fp8 it never does. The late ones are computed behind P V.
    static constexpr int kEarly =
        (C::kInt8 || C::kSavesRegisters ? 1 : C::kKeyPanels / 2) * kPerLane;
    using Early = WeightRun<C, 0, kEarly>;
    using Late = WeightRun<C, kEarly, Scores::kElements>;

    // Most tiles may have an element mask, so those get a loop that masks behind the MFMAs.
    static constexpr bool kElementMasks = C::kElementMasks != ElementMasks::none;

public:
    CK_TILE_DEVICE explicit SparsePipeline(const Job& job)
        : job_(job), iterator_(job.iterator()), tile_{iterator_.next()},
          kv_pipeline_(job.keys(tile_.block)), fill_(job.fill()), mask_(job.mask()),
          vote_(job.vote()) {}

    CK_TILE_DEVICE void run() {
        giving_way([&] { load_queries(); });
#pragma unroll
        for (int row = 0; row < Shape::kRows; ++row) { // full tiles come first
            softmax_.note_keys(row, tile_.block >= 0 && !iterator_.masked());
        }
        if constexpr (std::is_same_v<Pipeline, KvPipeline<C>>) { // one loop serves both sequences
#pragma nounroll
            do {
                visit(kv_pipeline_, [&] { return C::kFill && fill_.started(); });
            } while (C::kFill && start_filling([&](const auto& pooled) { kv_pipeline_ = pooled; }));
        } else {
            visit(kv_pipeline_, [] { return false; });
            start_filling([&](auto pooled) { visit(pooled, [] { return true; }); });
        }
        giving_way([&] { store(); });
    }

private:
    // All that remains of the kept tiles, or of the pooled ones.
    template <class Tiles, class IsPooled>
    CK_TILE_DEVICE void visit(Tiles& tiles, IsPooled is_pooled) {
        // Were Q still in flight, the compiler would wait for it in the loop, on every tile.
        ck::s_waitcnt<0>();
        if constexpr (Tiles::kDirect) { // with no write to LDS in its way, it would load Q later
#pragma unroll
            for (const auto& panel : queries_) {
                settle(ck::bit_cast<Words<sizeof(panel) / 4>>(panel));
            }
        }
        tiles.start();
        if constexpr (kElementMasks) {
            while (!iterator_.masked()) {
                attend<NoEntryMask>(tiles, is_pooled());
                tile_.block = tile_.next_block;
            }
        }
        while (tile_.block >= 0) {
            attend<std::conditional_t<kElementMasks, EntryMask<C>, NoEntryMask>>(tiles,
                                                                                 is_pooled());
            tile_.block = tile_.next_block;
        }
        tiles.finish();
    }

    template <class Entry, class Tiles>
    CK_TILE_DEVICE void attend(Tiles& tiles, bool pooled) {
        const bool masked = !kElementMasks && (pooled || iterator_.masked());
        Entry entry(job_, iterator_);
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
        score(tiles, scores, weights, entry);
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
            accumulate(tiles, scores, weights);
        } else {
            tiles.skip_values(tile_);
        }
    }

    // Q K^T. Each panel's maximum, and the early weights, go behind the panels that follow.
    template <class Tiles, class Entry>
    CK_TILE_DEVICE void score(Tiles& tiles, Scores& scores, Weights& weights, Entry& entry) {
        constexpr int kSteps = Pipeline::kKeySteps;
        using Order = ScoreOrder<C, kSteps, C::kFp8 ? 0 : kEarly>;
        const float key_scale = job_.key_scale(tile_.block);
#pragma unroll
        for (float& factor : scores.factor) {
            factor = scale_ * key_scale;
        }
        typename Pipeline::QkGemm::Sums products[C::kKeyPanels];
        TileCap<C> cap(job_.softcap());
        const auto admit = [&]<int Begin, int End>() {
            cap.template apply<Begin, End>(products);
            entry.template hide<Begin, End>(products);
            scores.template admit<Begin, End>(products);
        };
        tiles.multiply_keys(products, queries_, tile_, [&](auto step, auto half) {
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
                    const int query = job_.query(row, fresh_thread());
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
    template <class Tiles>
    CK_TILE_DEVICE void accumulate(Tiles& tiles, const Scores& scores, Weights& weights) {
        if constexpr (C::kFp8) {
            giving_way([&] {
                softmax_.rescale(scores, output_);
                Early::all(weights, scores, softmax_.origin());
            });
        }
        __builtin_amdgcn_s_setprio(2);
        using Beats = typename ValueOrder<C, Pipeline::kValueSteps, kEarly>::Beats;
        typename SkipVote<C>::Maxima maxima;
        tiles.multiply_values(output_, weights.panels, tile_, [&](auto step, auto half) {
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

    // Turns from the kept tiles to the pooled ones, and hands their pipeline to `use`. False if
    // none is left to visit.
    template <class Use>
    CK_TILE_DEVICE bool start_filling(Use use) {
        tile_.block = fill_.next();
        if (tile_.block < 0) {
            return false;
        }
        // Other waves may still be reading the slots, which direct requests write at once.
        if constexpr (KvPipeline<C>::kDirect) {
            lds_barrier();
        }
        const KvPipeline<C> pooled = job_.pooled_keys(tile_.block);
        if constexpr (!KvPipeline<C>::kDirect) {
            lds_barrier();
        }
        use(pooled);
        return true;
    }

    CK_TILE_DEVICE void load_queries() {
        using T = typename C::QkElement;
#pragma unroll
        for (int row = 0; row < Shape::kRows; ++row) {
            const auto read = job_.query_reader(row);
#pragma unroll
            for (int panel = 0; panel < C::kChannelPanels; ++panel) {
#pragma unroll
                for (int column = 0; column < Shape::kRun; column += 16 / sizeof(T)) {
                    const Words<4> words =
                        read((panel * kPanel + Shape::first_column() + column) * sizeof(T));
                    const int i = row * Shape::kRun + column;
                    __builtin_memcpy(&queries_[panel].words[i * sizeof(T) / 4], &words,
                                     sizeof(words));
                }
            }
        }
        scale_ = job_.scale();
    }

    CK_TILE_DEVICE void store() {
        typename Shape::PerRow lse;
        softmax_.finish(output_, lse);
        const uint32_t thread = fresh_thread();
        job_.apply_v_scale(output_, thread);
#pragma unroll
        for (int row = 0; row < Shape::kRows; ++row) {
            if (job_.has_row(row, thread)) {
                store_row(row, thread, lse[row]);
            }
        }
    }

    CK_TILE_DEVICE void store_row(int row, uint32_t thread, float lse) const {
        using T = typename C::Element;
        const auto write = job_.output_writer(row, thread, lse);
#pragma unroll
        for (int panel = 0; panel < ValueSide<C>::kChannelPanels; ++panel) {
#pragma unroll
            for (int column = 0; column < Shape::kRun; column += 8) {
                Words<4> words;
#pragma unroll
                for (int word = 0; word < 4; ++word) {
                    const int i = row * Shape::kRun + column + 2 * word;
                    words[word] = round_pair<T>(output_[panel][i], output_[panel][i + 1]);
                }
                write((panel * kPanel + column) * sizeof(T), words);
            }
        }
    }

    Job job_;
    typename Job::Iterator iterator_;
    TileCursor tile_;
    Pipeline kv_pipeline_;
    FillIterator<C> fill_;
    typename Job::Mask mask_;
    SkipVote<C> vote_;
    OnlineSoftmax<C> softmax_;
    float scale_; // from a product to a score
    PackedPanel<typename C::QkElement> queries_[C::kChannelPanels];
    OutputPanels<C> output_ = {};
};

} // namespace sparge::attention
