// Attention of 16 or 32 rows over a list of keys.
//
// So few rows cannot be divided among waves, and a wave's registers hold no more of a head of 512.
// The waves divide the channels instead. They add up their parts of the scores through LDS, and
// each multiplies all the weights by its own slice of V.
#pragma once

#include "kernels/gather/cache_reader.hpp"
#include "kernels/gather/score_exchange.hpp"
#include "kernels/gather/wave_rows.hpp"
#include "pipelines/softmax_order.hpp"

namespace sparge::attention {

template <class C>
class SlicedPipeline {
    using T = typename C::Element;
    using Shape = typename C::Shape;
    using Scores = TileScores<C>;
    using Weights = TileWeights<C>;
    using Channels = ScoreChannels<C>;
    using Strip = ValueStrip<C>;
    using Mfma = decltype(mfma_for<T, Shape::kSize>());
    using Sums = Panel<float, Shape>;
    using Piece = ck::fp32x4_t;

    // 16 rows wait for LDS, and not for MFMAs. Neither they nor a V of its own leave registers for
    // the wide ones' operands, or for the zeros that make up an odd count.
    static constexpr bool kWideKeys =
        kGfx950 && Shape::kRows == 2 && (C::kLatent || Channels::kOperands % 2 == 0);
    static constexpr bool kWideValues = kWideKeys && C::kLatent;
    static_assert(C::kForm != CacheForm::pe16 || C::kDim % 32 == 0, "k_pe starts a wide MFMA");

public:
    CK_TILE_DEVICE SlicedPipeline(const GatherArgs& args, const GatherJob& job, KeyQueue<C>& queue)
        : args_(args), job_(job), queue_(queue), cache_(args, job),
          rows_(args, job, queue, cache_.score_factor()),
          value_loader_(args, job.batch, job.kv_head) {}

    CK_TILE_DEVICE void run() {
        load_queries();
        queue_.fill(2 * C::kKeys);
        if (queue_.has_key(0)) {
            rows_.start();
            request_first_tile();
            int tile = 0;
#pragma nounroll
            do {
                attend(tile);
                tile += C::kKeys;
            } while (queue_.has_key(tile));
        }
        store();
    }

private:
    // A strip's registers are requested again, for the next tile, as soon as they have been used.
    CK_TILE_DEVICE void attend(int tile) {
        const int next = tile + C::kKeys;
        Sums products[1];
        multiply_keys(products[0], next);
        if constexpr (C::kWaves > 1) {
            exchange_.post(products[0]);
        }
        __builtin_amdgcn_s_setprio(0);
        queue_.fill(next + 2 * C::kKeys);

        Weights weights;
        if constexpr (C::kWaves == 1) {
            weigh_tile(weights, products, tile);
        } else {
            lds_barrier();
            if (__builtin_expect(tile == 0 || rows_.changes(tile) || !weigh_shares(weights), 0)) {
                exchange_.collect_all(products[0]);
                weigh_tile(weights, products, tile);
            }
        }
        rows_.softmax.add(weights);
        keep_order();
        __builtin_amdgcn_s_setprio(1);
        multiply_values(weights.panels[0], next);
    }

    CK_TILE_DEVICE void weigh_tile(Weights& weights, const Sums (&products)[1], int tile) {
        Scores scores = rows_.new_scores();
        scores.template admit<0, Scores::kElements>(products);
        if (__builtin_expect(rows_.changes(tile) | rows_.softmax.exceeds(scores), 0)) {
            rows_.adjust(scores, tile);
        }
        WeightRun<C, 0, Scores::kElements>::all(weights, scores, rows_.softmax.origin());
    }

    // The short way, on which a wave computes only its share of the weights, as if that were the
    // start of the tile. False if the softmax's origin does not hold for all shares.
    CK_TILE_DEVICE bool weigh_shares(Weights& weights) const {
        constexpr int kElements = 4 * ScoreExchange<C>::kShare;
        Sums products[1] = {};
        exchange_.collect(products[0]);
        Scores scores = rows_.new_scores();
        scores.template admit<0, kElements>(products);
        const float largest = scores.largest[0];
        float origin = 0;
#pragma unroll
        for (int row = 0; row < Shape::kRows; ++row) {
            const bool own = Shape::kRows == 1 || row == exchange_.own_row();
            const float candidate = rows_.softmax.origin()[row];
            origin = own || row == 0 ? candidate : origin;
            scores.largest[row] = own ? largest : -INFINITY;
        }
        WeightRun<C, 0, kElements>::all(weights, scores, {origin});
        const float sum = weights.sums[0];
        weights.sums[0] = rows_.softmax.exceeds(scores) ? NAN : sum;
        return exchange_.trade(weights);
    }

    CK_TILE_DEVICE void request_first_tile() {
#pragma unroll
        for (int strip = 0; strip < C::kStrips; ++strip) {
            cache_.request(keys_[strip], queue_.token(0, 16 * strip + lane_in_quarter()));
            keep_order();
        }
#pragma unroll
        for (int strip = 0; !C::kLatent && strip < C::kStrips; ++strip) {
            value_loader_.request(stored_values_[strip], queue_.tokens(0, C::first_key(strip)));
            keep_order();
        }
    }

    // Adds product `i` of `count`. A wide MFMA does the first of each two together with the second.
    template <bool Wide, class Left, class Right>
    static CK_TILE_DEVICE void multiply(Piece& sums, int i, int count, Left left, Right right) {
        if (!Wide) {
            Mfma{}(sums, ck::bit_cast<typename Mfma::AVecType>(left(i)),
                   ck::bit_cast<typename Mfma::BVecType>(right(i)));
        } else if (i % 2 == 1) {
            WideMfma<T, Shape::kSize>{}(sums, join(left(i - 1), left(i)),
                                        join(right(i - 1), right(i)));
        } else if (i ==
                   count - 1) { // after a wide MFMA, clang 20 would start a narrow one too soon
            WideMfma<T, Shape::kSize>{}(sums, join(left(i), 0), join(right(i), 0));
        }
    }

    CK_TILE_DEVICE void pass_as_values(const Words<2>* keys, int strip) {
        if constexpr (C::kLatent) {
            LatentStage<C>::pass(keys, values_[strip], exchange_.latent_stage());
            keep_order();
        }
    }

    // The operands of an fp8 cache are widened behind the MFMAs, two ahead.
    CK_TILE_DEVICE void multiply_keys(Sums& products, int next) {
        constexpr int kReady = C::kCache == Fp8::none ? Channels::kOperands : 2;
        products = {};
#pragma unroll
        for (int strip = 0; strip < C::kStrips; ++strip) {
            const uint32_t token = queue_.token(next, 16 * strip + lane_in_quarter());
            keep_order();
            Words<2> keys[Channels::kOperands];
#pragma unroll
            for (int i = 0; i < kReady; ++i) {
                keys[i] = cache_.operand(keys_[strip], i);
            }
            if constexpr (kReady == Channels::kOperands) {
                pass_as_values(keys, strip);
            }
#pragma unroll
            for (int i = 0; i < Channels::kOperands; ++i) {
#pragma unroll
                for (int row = 0; row < Shape::kRows; ++row) {
                    Piece& sums = products.pieces[row * C::kStrips + strip];
                    if (C::kForm == CacheForm::pe16 && i == C::kDim / 16) {
                        sums *= cache_.main_factor();
                    }
                    multiply<kWideKeys>(
                        sums, i, Channels::kOperands, [&](int j) { return keys[j]; },
                        [&](int j) { return queries_[row].operand(j); });
                    if (row == 0 && i + kReady < Channels::kOperands) {
                        keep_order();
                        keys[i + kReady] = cache_.operand(keys_[strip], i + kReady);
                        keep_order();
                    }
                }
                if (i + kReady == Channels::kOperands - 1) {
                    pass_as_values(keys, strip);
                }
            }
            keep_order();
            cache_.request(keys_[strip], token);
        }
        keep_order();
    }

    // Operands are transposed two steps ahead, since an MFMA must wait for a register just written.
    CK_TILE_DEVICE void multiply_values(const PackedPanel<T>& weights, int next) {
        constexpr int kSteps = C::kStrips * Strip::kChunk;
        const auto transposed = [&](int step) {
            const int strip = step / Strip::kChunk, channel = step % Strip::kChunk;
            if (!C::kLatent && channel == 0) {
                values_[strip] = cache_.widen(stored_values_[strip]);
            }
            return values_[strip].operand(channel);
        };
        Words<2> operands[kSteps] = {transposed(0), transposed(1)};
        Words<4> tokens;
        ck::static_for<0, kSteps, 1>{}([&](auto step) {
            constexpr int kStrip = step / Strip::kChunk, kChannel = step % Strip::kChunk;
            if constexpr (!C::kLatent && kChannel == 0) {
                tokens = queue_.tokens(next, C::first_key(kStrip));
            }
#pragma unroll
            for (int row = 0; row < Shape::kRows; ++row) {
                keep_order();
                multiply<kWideValues>(
                    output(row, kChannel), kStrip, C::kStrips,
                    [&](int strip) { return operands[strip * Strip::kChunk + kChannel]; },
                    [&](int strip) { return weights.operand(row * C::kStrips + strip); });
                keep_order();
                if constexpr (constexpr int kAhead = step + 2; kAhead < kSteps) {
                    operands[kAhead] = transposed(kAhead);
                }
            }
            if constexpr (!C::kLatent && kChannel == Strip::kChunk - 1) {
                value_loader_.request(stored_values_[kStrip], tokens);
            }
        });
        keep_order();
    }

    // That channel of the four chunks which the lane's quarter holds.
    CK_TILE_DEVICE Piece& output(int row, int channel) {
        return rows_.output[channel / C::kStrips].pieces[row * C::kStrips + channel % C::kStrips];
    }

    CK_TILE_DEVICE void load_queries() {
#pragma unroll
        for (int row = 0; row < Shape::kRows; ++row) {
            const GatherJob::Row own = rows_.own(row);
            Channels& query = queries_[row];
            ScoreLoader<C, Channels>(args_, args_.q, args_.q_pe, job_.batch, own.head)
                .request(query, own.query);
            if constexpr (!C::kLatent) {
                query.main.clear_from(args_.dim);
            }
            query.pe.clear_from(args_.pe_dim);
        }
    }

    CK_TILE_DEVICE void store() {
        const float factor = cache_.output_factor();
        rows_.store([&](int row, auto* out, uint32_t thread) {
#pragma unroll
            for (int chunk = 0; chunk < 4; ++chunk) {
                const int first = Strip::channel(thread % kWaveSize / 16 * 4 + chunk);
                if (C::kLatent || first < args_.value_dim) {
                    store_channels<Strip::kChunk>(out + first, [&](int channel) {
                        return output(row, channel)[chunk] * factor;
                    });
                }
            }
        });
    }

    const GatherArgs& args_;
    const GatherJob& job_;
    KeyQueue<C>& queue_;
    const CacheReader<C> cache_;
    WaveRows<C> rows_;
    const ValueGatherer<C> value_loader_;
    const ScoreExchange<C> exchange_;
    Channels queries_[Shape::kRows];
    typename CacheReader<C>::Keys keys_[C::kStrips];
    typename CacheReader<C>::Values stored_values_[C::kStrips]; // unless they are the keys
    Strip values_[C::kStrips];
};

} // namespace sparge::attention
