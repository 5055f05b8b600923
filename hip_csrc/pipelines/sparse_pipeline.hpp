// Attention of one Q block over its kept tiles, and then over the pooled ones. As in CK's qr_async
// pipeline, Q stays in registers and K goes straight to LDS ahead of its use.
#pragma once

#include "ck_tile/ops/epilogue/default_2d_epilogue.hpp"
#include "pipelines/block_iterator.hpp"
#include "pipelines/fill.hpp"
#include "pipelines/kv_pipeline.hpp"
#include "pipelines/mask.hpp"
#include "pipelines/pv_skip.hpp"
#include "pipelines/qk_gemm.hpp"
#include "pipelines/scheduler.hpp"
#include "pipelines/softmax.hpp"

namespace sparge::attention {

template <class C>
class SparsePipeline {
    using PvGemm = PanelGemm<typename C::PvElement, C::kWaves>;
    using Keys = typename KvPipeline<C>::Keys;
    using Values = typename KvPipeline<C>::Values;
    using Panel = typename PvGemm::C;
    using Scores = Panel[kKeyPanels];

public:
    CK_TILE_DEVICE explicit SparsePipeline(const AttentionArgs& args)
        : args_(args), blocks_q_(ck::integer_divide_ceil(args.seq_q, C::kBlockM)),
          blocks_k_(ck::integer_divide_ceil(args.seq_k, kTileKeys)),
          work_(WorkTile::schedule(args, blocks_q_)), row_(work_.q_block * C::kBlockM + lane_row()),
          iterator_(args, map_row(), blocks_k_), block_(iterator_.next()),
          kv_pipeline_(args.k, args.v, args.seq_k, work_.batch, work_.kv_head, block_),
          mask_(args, work_.batch, row_), vote_(args, work_.head, row_) {}

    CK_TILE_DEVICE void run() {
        load_queries();
        // Were Q still in flight, the compiler would wait for it inside the loop, on every tile.
        kv_pipeline_.drain();
        softmax_.note_keys(block_ >= 0 && !iterator_.masked()); // full tiles come first
        FillIterator fill(args_, key_head(), map_row(), blocks_k_);
        // A second copy of the loop, for the pooled tiles, would not fit in the registers.
#pragma nounroll
        do {
            while (block_ >= 0) {
                const bool pooled = C::kFill && fill.started();
                const bool masked = pooled || iterator_.masked();
                GroupBiases biases;
                if (pooled) {
                    biases = fill.biases();
                    real_keys_ = biases.shown();
                    next_block_ = fill.next();
                } else {
                    real_keys_ = masked ? mask_.real_keys(block_) : RealKeys{};
                    next_block_ = iterator_.next();
                }
                Scores scores;
                score(scores, pooled);
                if (masked) {
                    if (pooled) {
                        biases.add_fill_bias(scores);
                    }
                    softmax_.note_keys(mask_.apply_mask(scores, block_, real_keys_));
                }
                online_softmax(scores, pooled);
                kv_pipeline_.next_tile();
                block_ = next_block_;
            }
            kv_pipeline_.drain();
        } while (C::kFill && start_filling(fill));
        store();
    }

private:
    // Turns from the kept tiles to the pooled ones. False if none is left to visit.
    CK_TILE_DEVICE bool start_filling(FillIterator& fill) {
        block_ = fill.next();
        if (block_ < 0) {
            return false;
        }
        mask_.lift_window();
        stage_barrier<0>(); // the new loads go to slots that other waves may still be reading
        kv_pipeline_ = KvPipeline<C>(args_.pooled.k, args_.pooled.v, count_groups(args_.seq_k),
                                     work_.batch, work_.kv_head, block_, /*midway=*/true);
        return true;
    }

    CK_TILE_DEVICE int64_t map_row() const { return query_head() * blocks_q_ + work_.q_block; }
    CK_TILE_DEVICE int64_t query_head() const {
        return int64_t{work_.batch} * args_.heads_q + work_.head;
    }
    CK_TILE_DEVICE int64_t key_head() const {
        return int64_t{work_.batch} * args_.heads_k + work_.kv_head;
    }

    // Columns 32 * panel and on of this workgroup's rows of Q or of the output.
    template <class T, class Tensor>
    CK_TILE_DEVICE auto block_window(const AttentionOperand& operand, int panel) const {
        const Blocks<T, C::kBlockM, C::kHeadDim> blocks(operand, work_.batch, work_.head,
                                                        args_.seq_q);
        return blocks[work_.q_block].template window<T, C::kBlockM, kPanel>(
            0, panel * kPanel, Tensor::get_tile_distribution());
    }

    CK_TILE_DEVICE void load_queries() {
#pragma unroll
        for (int i = 0; i < C::kChannelPanels; ++i) {
            block_window<typename C::QkElement, typename QkGemm<C>::A>(args_.q, i)
                .load(queries_[i]);
        }
        scale_ = args_.scale * float(M_LOG2E);
        if constexpr (C::kInt8) {
            scale_ *= args_.q_scale[query_head() * args_.seq_q + ck::min(row_, args_.seq_q - 1)];
        }
    }

    template <int N>
    CK_TILE_DEVICE LdsByte* acquire() {
        return kv_pipeline_.template acquire<N>(block_, real_keys_, next_block_);
    }

    // The tile's scores in log2 units.
    CK_TILE_DEVICE void score(Scores& scores, bool pooled) {
        float scale = scale_;
        if constexpr (C::kInt8) {
            if (C::kFill && pooled) {
                const int tiles = ck::integer_divide_ceil(count_groups(args_.seq_k), kTileKeys);
                scale *= load_uniform(args_.pooled.k_scale + key_head() * tiles + block_);
            } else {
                scale *= load_uniform(args_.k_scale + key_head() * blocks_k_ + block_);
            }
        }
        typename QkGemm<C>::C products[kKeyPanels] = {};
        ck::static_for<0, Keys::kStages, 1>{}(
            [&](auto stage) { qk_gemm<C, stage>(products, queries_, acquire<stage>()); });
#pragma unroll
        for (int i = 0; i < kKeyPanels; ++i) {
            scores[i] = ck::cast_tile<float>(products[i]);
        }
        multiply(scores, scale);
    }

    // Adds the tile to the softmax and the output. A wave that skips it still takes part in every
    // stage, because the others need its share of V and its arrival at the barriers.
    CK_TILE_DEVICE void online_softmax(Scores& scores, bool pooled) {
        const float tile_max = softmax_.tile_max(scores);
        // A pooled tile is never skipped.
        vote_.cast(C::kFill && pooled ? INFINITY : tile_max - softmax_.row_max(), scores);

        bool needed;
        typename PvGemm::A weights[kKeyPanels];
        ck::static_for<0, Values::kStages, 1>{}([&](auto stage) {
            LdsByte* const values = acquire<Keys::kStages + stage>();
            if constexpr (stage == 0) {
                needed = vote_.tile_needed();
            }
            if (!needed) {
                return;
            }
            if constexpr (stage == 0) {
                softmax_.rescale(tile_max, output_);
            }
#pragma unroll
            for (int i = 0; i < Values::kStagePanels; ++i) {
                if (const PanelIndex at = Values::panel(stage, i); at.channels == 0) {
                    softmax_.exp_scores(scores[at.keys], weights[at.keys]);
                }
            }
#pragma unroll
            for (int i = 0; i < Values::kStagePanels; ++i) {
                const PanelIndex at = Values::panel(stage, i);
                PvGemm::accumulate(output_[at.channels], weights[at.keys], values, i);
            }
            PvGemm::template read_ahead<Values::kStagePanels>();
        });
    }

    CK_TILE_DEVICE void store() {
        float lse = softmax_.finish(output_);
        if (row_ >= args_.seq_q) {
            return;
        }
        const int64_t token = query_head() * args_.seq_q + row_;
        if (C::kInt8 && args_.row_bias && lse != -INFINITY) {
            lse += args_.scale * args_.row_bias[token];
            lse = __builtin_isfinite(lse) ? lse : NAN; // an infinity would pass for an empty row
        }
        if (lane_half() == 0) {
            args_.lse[token] = lse;
        }

        using Element = typename C::Element;
        using Epilogue =
            ck::Default2DEpilogue<ck::Default2DEpilogueProblem<float, Element, false, false>>;
#pragma unroll
        for (int i = 0; i < C::kChannelPanels; ++i) {
            if constexpr (C::kFp8) {
                dequantise(output_[i], args_.v_scale + key_head() * C::kHeadDim + i * kPanel);
            }
            auto window = block_window<Element, Panel>(args_.out, i);
            Epilogue{}(window, output_[i], nullptr);
        }
    }

    static CK_TILE_DEVICE void dequantise(Panel& output, const float* channel_scales) {
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) {
            output.get_thread_buffer()[i] *= channel_scales[result_column(i)];
        }
    }

    const AttentionArgs& args_;
    const int blocks_q_;
    const int blocks_k_;
    const WorkTile work_;
    const int row_; // this lane's query
    BlockIterator<C> iterator_;
    int block_;
    RealKeys real_keys_;
    int next_block_;
    KvPipeline<C> kv_pipeline_;
    RowMask<C::kMasked> mask_;
    SkipVote<C> vote_;
    OnlineSoftmax<C> softmax_;
    float scale_; // from a product to a score
    typename QkGemm<C>::A queries_[C::kChannelPanels];
    Panel output_[C::kChannelPanels] = {};
};

} // namespace sparge::attention
