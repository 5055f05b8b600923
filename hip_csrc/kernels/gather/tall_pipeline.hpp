// Attention of 128 rows over a list of keys: the block kernel's steps, with loaders that gather.
#pragma once

#include "kernels/gather/wave_rows.hpp"
#include "pipelines/gather_loader.hpp"
#include "pipelines/kv_pipeline.hpp"
#include "pipelines/softmax_order.hpp"

namespace sparge::attention {

template <class C>
class TallPipeline {
    using T = typename C::Element;
    using Shape = typename C::Shape;
    using Keys = GatherLoader<CopyLanding<C, T, true>, QueuedKeys<C>>;
    using Values = GatherLoader<TransposeLanding<C>, QueuedKeys<C>>;
    using Pipeline = KvPipeline<C, Values, Keys>;

    static constexpr int kEarly = C::kKeyPanels / 2 * kPerLane;
    using Early = WeightRun<C, 0, kEarly>;
    using Late = WeightRun<C, kEarly, TileScores<C>::kElements>;

    static_assert(Shape::kRows == 1);

public:
    CK_TILE_DEVICE TallPipeline(const GatherArgs& args, const GatherJob& job, KeyQueue<C>& queue)
        : args_(args), job_(job), queue_(queue), rows_(args, job, queue) {}

    CK_TILE_DEVICE void run() {
        load_queries();
        queue_.fill(2 * C::kKeys);
        if (queue_.has_key(0)) {
            rows_.start();
            Pipeline pipeline({args_.k, job_.batch, job_.kv_head, args_.dim, queue_},
                              {args_.v, job_.batch, job_.kv_head, args_.value_dim, queue_}, 0);
            pipeline.start();
            int tile = 0;
#pragma nounroll
            do {
                __builtin_amdgcn_s_setprio(1);
                queue_.fill(tile + 3 * C::kKeys);
                keep_order();
                attend(pipeline, tile);
                tile += C::kKeys;
            } while (queue_.has_key(tile));
        }
        giving_way([&] { store(); });
    }

private:
    CK_TILE_DEVICE void attend(Pipeline& pipeline, int tile) {
        using Order = ScoreOrder<C, Pipeline::kKeySteps, kEarly>;
        using Beats = typename ValueOrder<C, Pipeline::kValueSteps, kEarly>::Beats;
        const auto& origin = rows_.softmax.origin();
        TileScores<C> scores = rows_.new_scores();
        TileWeights<C> weights;
        typename Pipeline::QkGemm::Sums products[C::kKeyPanels];
        pipeline.multiply_keys(products, queries_, {}, [&](auto step, auto half) {
            if constexpr (half == 1) {
                scores.template admit<Order::admitted(step), Order::admitted(step + 1)>(products);
            }
            Early::template beats<typename Order::Beats, step, half>(weights, scores, origin);
        });
        scores.template admit<Order::admitted(Pipeline::kKeySteps), scores.kElements>(products);
        if (__builtin_expect(rows_.changes(tile) | rows_.softmax.exceeds(scores), 0)) {
            giving_way([&] {
                rows_.adjust(scores, tile);
                Early::all(weights, scores, origin);
            });
        }
        __builtin_amdgcn_s_setprio(2);
        pipeline.multiply_values(rows_.output, weights.panels, {}, [&](auto step, auto half) {
            Late::template beats<Beats, step, half>(weights, scores, origin);
        });
        rows_.softmax.add(weights);
    }

    // The first of the lane's eight channels of that number.
    static CK_TILE_DEVICE int channel(int eight, uint32_t thread = threadIdx.x) {
        return eight / 2 * kPanel + Shape::first_column(thread) + eight % 2 * 8;
    }

    CK_TILE_DEVICE void load_queries() {
        const GatherJob::Row own = rows_.own(0);
        const T* query = TokenRows<T>(args_.q, job_.batch, own.head)[own.query];
#pragma unroll
        for (int eight = 0; eight < 2 * C::kChannelPanels; ++eight) {
            const Words<4> words = load_words<4>(query + ck::min(channel(eight), args_.dim - 8)) &
                                   -(channel(eight) < args_.dim);
            __builtin_memcpy(&queries_[eight / 2].words[eight % 2 * 4], &words, sizeof(words));
        }
    }

    CK_TILE_DEVICE void store() {
        rows_.store([&](int /*row*/, auto* out, uint32_t thread) {
#pragma unroll
            for (int eight = 0; eight < 2 * C::kChannelPanels; ++eight) {
                if (const int first = channel(eight, thread); first < args_.value_dim) {
                    store_channels<8>(out + first, [&](int i) {
                        return rows_.output[eight / 2][eight % 2 * 8 + i];
                    });
                }
            }
        });
    }

    const GatherArgs& args_;
    const GatherJob& job_;
    KeyQueue<C>& queue_;
    WaveRows<C> rows_;
    PackedPanel<T> queries_[C::kChannelPanels];
};

} // namespace sparge::attention
