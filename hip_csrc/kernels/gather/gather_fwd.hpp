// Attention of 16 or 32 rows over a list of keys.
//
// So few rows cannot be divided among waves, and a wave's registers hold no more of a head of 512.
// The waves divide the channels instead. They add up their parts of the scores through LDS, all
// compute the same weights, and each multiplies those by its own slice of V.
#pragma once

#include "kernels/gather/score_exchange.hpp"
#include "pipelines/mask.hpp"
#include "pipelines/softcap.hpp"
#include "pipelines/softmax.hpp"
#include "pipelines/softmax_order.hpp"

namespace sparge::attention {

template <class C>
class GatherPipeline {
    using T = typename C::Element;
    using Shape = typename C::Shape;
    using Scores = TileScores<C>;
    using Weights = TileWeights<C>;
    using Channels = ScoreChannels<C>;
    using Strip = ValueStrip<C>;
    using Mfma = decltype(mfma_for<T, Shape::kSize>());
    using Sums = Panel<float, Shape>;
    using Piece = ck::fp32x4_t;

public:
    CK_TILE_DEVICE GatherPipeline(const GatherArgs& args, const GatherJob& job)
        : args_(args), job_(job), queue_(args, job),
          key_loader_(args, args.k, args.k_pe, job.batch, job.kv_head),
          value_loader_(args, job.batch, job.kv_head) {}

    CK_TILE_DEVICE void run() {
        load_queries();
        queue_.fill(2 * C::kKeys);
        if (queue_.has_key(0)) {
#pragma unroll
            for (int row = 0; row < Shape::kRows; ++row) { // unmasked tiles come first
                softmax_.note_keys(row, !queue_.masked(0));
            }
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
        exchange_.post(products[0]);
        __builtin_amdgcn_s_setprio(0);
        queue_.fill(next + 2 * C::kKeys);
        exchange_.collect(products[0]);

        Scores scores;
#pragma unroll
        for (float& factor : scores.factor) {
            factor = args_.scale * float(M_LOG2E);
        }
        if (__builtin_expect(args_.softcap.ceiling != 0, 0)) {
            products[0].update([&](float x, int) { return cap(x, args_.softcap); });
        }
        scores.template admit<0, Scores::kElements>(products);
        if (const bool masked = queue_.masked(tile);
            __builtin_expect(masked | softmax_.exceeds(scores), 0)) {
            adjust(scores, tile, masked);
        }
        Weights weights;
        WeightRun<C, 0, Scores::kElements>::all(weights, scores, softmax_.origin());
        softmax_.add(weights);
        keep_order();
        __builtin_amdgcn_s_setprio(1);
        multiply_values(weights.panels[0], next);
    }

    CK_TILE_DEVICE void request_first_tile() {
#pragma unroll
        for (int strip = 0; strip < C::kStrips; ++strip) {
            key_loader_.request(keys_[strip], queue_.token(0, strip));
            keep_order();
        }
#pragma unroll
        for (int strip = 0; !C::kLatent && strip < C::kStrips; ++strip) {
            value_loader_.request(values_[strip], queue_.tokens(0, strip));
            keep_order();
        }
    }

    static CK_TILE_DEVICE void multiply(Piece& sums, Words<2> left, Words<2> right) {
        Mfma{}(sums, ck::bit_cast<typename Mfma::AVecType>(left),
               ck::bit_cast<typename Mfma::BVecType>(right));
    }

    CK_TILE_DEVICE void multiply_keys(Sums& products, int next) {
        products = {};
#pragma unroll
        for (int strip = 0; strip < C::kStrips; ++strip) {
            const uint32_t token = queue_.token(next, strip);
            keep_order();
            if constexpr (C::kLatent) {
                LatentStage<C>::pass(keys_[strip], values_[strip], exchange_.latent_stage());
                keep_order();
            }
#pragma unroll
            for (int i = 0; i < Channels::kOperands; ++i) {
#pragma unroll
                for (int row = 0; row < Shape::kRows; ++row) {
                    multiply(products.pieces[row * C::kStrips + strip], keys_[strip].operand(i),
                             queries_[row].operand(i));
                }
            }
            keep_order();
            key_loader_.request(keys_[strip], token);
        }
        keep_order();
    }

    // Each operand is transposed two steps ahead, since an MFMA must wait for a register just
    // written.
    CK_TILE_DEVICE void multiply_values(const PackedPanel<T>& weights, int next) {
        constexpr int kSteps = C::kStrips * Strip::kChunk;
        Words<2> operands[kSteps] = {values_[0].operand(0), values_[0].operand(1)};
        Words<4> tokens;
        ck::static_for<0, kSteps, 1>{}([&](auto step) {
            constexpr int kStrip = step / Strip::kChunk, kChannel = step % Strip::kChunk;
            if constexpr (!C::kLatent && kChannel == 0) {
                tokens = queue_.tokens(next, kStrip);
            }
#pragma unroll
            for (int row = 0; row < Shape::kRows; ++row) {
                keep_order();
                multiply(output(row, kChannel), operands[step],
                         weights.operand(row * C::kStrips + kStrip));
                keep_order();
                if constexpr (constexpr int kAhead = step + 2; kAhead < kSteps) {
                    operands[kAhead] =
                        values_[kAhead / Strip::kChunk].operand(kAhead % Strip::kChunk);
                }
            }
            if constexpr (!C::kLatent && kChannel == Strip::kChunk - 1) {
                value_loader_.request(values_[kStrip], tokens);
            }
        });
        keep_order();
    }

    // That channel of the four chunks which the lane's quarter holds.
    CK_TILE_DEVICE Piece& output(int row, int channel) {
        return output_[channel / C::kStrips].pieces[row * C::kStrips + channel % C::kStrips];
    }

    // The long way to a tile's scores.
    CK_TILE_DEVICE void adjust(Scores& scores, int tile, bool masked) {
        scores.apply_factor([&](int row) { return masked || softmax_.row_exceeds(scores, row); });
        if (masked) {
            apply_mask(scores.panels[0], tile);
        }
        scores.find_largest();
        if (softmax_.exceeds(scores)) {
            softmax_.rescale(scores, output_);
        }
    }

    CK_TILE_DEVICE void apply_mask(Sums& scores, int tile) {
        uint32_t any = 0;
#pragma unroll
        for (int strip = 0; strip < C::kStrips; ++strip) {
            const Words<4> viewers = queue_.viewers(tile, strip);
#pragma unroll
            for (int key = 0; key < 4; ++key) {
                any |= viewers[key];
#pragma unroll
                for (int row = 0; row < Shape::kRows; ++row) {
                    const int i = row * Shape::kRun + strip * 4 + key;
                    scores.set(i, select_by_bit(viewers[key], bits_[row], scores[i], -INFINITY));
                }
            }
        }
#pragma unroll
        for (int row = 0; row < Shape::kRows; ++row) {
            softmax_.note_keys(row, any >> bits_[row] & 1);
        }
    }

    CK_TILE_DEVICE void load_queries() {
#pragma unroll
        for (int row = 0; row < Shape::kRows; ++row) {
            const GatherJob::Row own = job_.row(args_, Shape::row(row));
            bits_[row] = queue_.bit_of(own.query);
            Channels& query = queries_[row];
            ScoreLoader<C>(args_, args_.q, args_.q_pe, job_.batch, own.head)
                .request(query, own.query);
#pragma unroll
            for (int piece = 0; !C::kLatent && piece < Channels::kPieces; ++piece) {
                query.pieces[piece] &= -(Channels::channel(piece) < args_.dim);
            }
            if constexpr (C::kPeDim > 0) {
                query.pe &= -(Channels::pe_channel() < args_.pe_dim);
            }
        }
    }

    CK_TILE_DEVICE void store() {
        typename Shape::PerRow lse;
        softmax_.finish(output_, lse);
        const uint32_t thread = fresh_thread();
        const int item = job_.batch * args_.splits + job_.split;
#pragma unroll
        for (int row = 0; row < Shape::kRows; ++row) {
            const GatherJob::Row own = job_.row(args_, Shape::row(row, thread));
            if (!own.real) {
                continue;
            }
            if (thread < Shape::kSize) {
                *TokenRows<float>(args_.lse, item, own.head)[own.query] = lse[row];
            }
            if (args_.splits > 1) {
                store_row(row, TokenRows<float>(args_.out, item, own.head)[own.query], thread);
            } else {
                store_row(row, TokenRows<T>(args_.out, item, own.head)[own.query], thread);
            }
        }
    }

    template <class Out>
    CK_TILE_DEVICE void store_row(int row, Out* out, uint32_t thread) {
        constexpr int kPerWord = 4 / sizeof(Out), kWords = ck::min(Strip::kChunk / kPerWord, 4);
#pragma unroll
        for (int chunk = 0; chunk < 4; ++chunk) {
            const int first = Strip::channel(thread % kWaveSize / 16 * 4 + chunk);
            if (!C::kLatent && first >= args_.value_dim) {
                continue;
            }
#pragma unroll
            for (int start = 0; start < Strip::kChunk; start += kWords * kPerWord) {
                Words<kWords> words;
#pragma unroll
                for (int word = 0; word < kWords; ++word) {
                    const int channel = start + word * kPerWord;
                    const float value = output(row, channel)[chunk];
                    if constexpr (kPerWord == 1) {
                        words[word] = ck::bit_cast<int32_t>(value);
                    } else {
                        words[word] = round_pair<T>(value, output(row, channel + 1)[chunk]);
                    }
                }
                store_words<kWords>(out + first + start, words);
            }
        }
    }

    const GatherArgs& args_;
    const GatherJob& job_;
    KeyQueue<C> queue_;
    const ScoreLoader<C> key_loader_;
    const ValueGatherer<C> value_loader_;
    const ScoreExchange<C> exchange_;
    OnlineSoftmax<C> softmax_;
    int bits_[Shape::kRows]; // of the lane's rows, among a key's viewers
    Channels queries_[Shape::kRows];
    Channels keys_[C::kStrips];
    Strip values_[C::kStrips];
    Sums output_[C::kChannelPanels] = {};
};

template <class C>
struct GatherKernel {
    using Args = GatherArgs;

    static constexpr int kThreads = C::kWaves * kWaveSize;
    static constexpr int kMinWavesPerSimd = 2;

    static CK_TILE_DEVICE void run(const Args& args) {
        if (const GatherJob job(args); job.rows > 0) {
            GatherPipeline<C>(args, job).run();
        }
    }
};

} // namespace sparge::attention
