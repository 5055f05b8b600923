// What precedes and follows the backward pass. Both only stream through the tokens.
#pragma once

#include "kernels/predict/wave.hpp"
#include "pipelines/backward/config.hpp"
#include "pipelines/tile_scores.hpp"

namespace sparge::attention::backward {

// A thread has eight channels of a token at a time.
template <class Args_, int HeadDim>
struct TokenPass {
    using Args = Args_;

    static constexpr int kThreads = kTokenPassThreads;
    static constexpr int kMinWavesPerSimd = 4;

    static constexpr uint32_t kLanes = HeadDim / 8; // for a token
    static constexpr int kRounds = kTokenPassRows * kLanes / kThreads;

    int batch, head, tile, length;

    CK_TILE_DEVICE explicit TokenPass(const Args& args) : length(args.length) {
        const uint32_t tiles = uint32_t(length - 1) / kTokenPassRows + 1, heads = args.heads;
        tile = scalar(blockIdx.x % tiles);
        head = scalar(blockIdx.x / tiles % heads);
        batch = scalar(blockIdx.x / tiles / heads);
    }

    template <class T, int Width = HeadDim>
    CK_TILE_DEVICE Rows rows_of(const AttentionOperand& operand, int of_head) const {
        return Blocks<T, kTokenPassRows, Width>(operand, batch, of_head, length)[tile];
    }

    static CK_TILE_DEVICE int row(int round) { return (round * kThreads + threadIdx.x) / kLanes; }

    CK_TILE_DEVICE int token(int round) const { return tile * kTokenPassRows + row(round); }

    // Out of range past the last token.
    template <class T>
    CK_TILE_DEVICE int offset(Rows rows, int round) const {
        const int inside = row(round) * rows.pitch + threadIdx.x % kLanes * 8 * sizeof(T);
        return token(round) < length ? inside : rows.extent;
    }
};

template <class T, int HeadDim>
struct RowTermsKernel : TokenPass<RowTermsArgs, HeadDim> {
    using Pass = TokenPass<RowTermsArgs, HeadDim>;

    static CK_TILE_DEVICE void run(const RowTermsArgs& args) {
        const Pass pass(args);
        const Rows out = pass.template rows_of<T>(args.out, pass.head);
        const Rows d_out = pass.template rows_of<T>(args.d_out, pass.head);
        float products[Pass::kRounds];
#pragma unroll
        for (int round = 0; round < Pass::kRounds; ++round) {
            const auto channels = [&](Rows rows) {
                const Words<4> words = rows.load<4>(pass.template offset<T>(rows, round));
                return ck::bit_cast<ck::thread_buffer<T, 8>>(words);
            };
            const auto left = channels(out), right = channels(d_out);
            float sum = 0;
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                sum += ck::type_convert<float>(left[i]) * ck::type_convert<float>(right[i]);
            }
            products[round] = prediction::run_reduce<Pass::kLanes>(sum, prediction::Sum{});
        }
        // A token's lanes share its result, so each of the first few takes one round's.
        const int own = threadIdx.x % Pass::kLanes;
        float product = products[0];
#pragma unroll
        for (int round = 1; round < Pass::kRounds; ++round) {
            product = own == round ? products[round] : product;
        }
        if (own < Pass::kRounds && pass.token(own) < args.length) {
            const int64_t sequence = int64_t{pass.batch} * args.heads + pass.head;
            write_terms(args, sequence * args.length + pass.token(own), product);
        }
        if (args.census && blockIdx.x == 0 && threadIdx.x == 0) {
            *args.census = {};
        }
    }

private:
    static CK_TILE_DEVICE void write_terms(const RowTermsArgs& args, int64_t query, float product) {
        // Rounding to bf16 relies on a NaN without low bits.
        const auto tidy = [](float x) { return x == x ? x : NAN; };
        const float lse = args.lse[query];
        const float shift = tidy(-lse * float(M_LOG2E)), delta = tidy(product - args.d_lse[query]);
        const ck::fp32x2_t terms{shift, kGfx950 ? -delta : delta};
        reinterpret_cast<ck::fp32x2_t*>(args.terms)[query] =
            lse == -INFINITY ? ck::fp32x2_t{-INFINITY, 0} : terms;
    }
};

template <class T, int HeadDim>
struct RoundSumsKernel : TokenPass<RoundSumsArgs, HeadDim> {
    using Pass = TokenPass<RoundSumsArgs, HeadDim>;

    static CK_TILE_DEVICE void run(const RoundSumsArgs& args) {
        if (args.choice.census && !fuses(args.choice)) {
            return;
        }
        const Pass pass(args);
        ck::fp32x8_t totals[Pass::kRounds] = {};
        for (int part = 0; part < args.parts; ++part) {
            const Rows sums =
                pass.template rows_of<float>(args.sums, pass.head * args.parts + part);
#pragma unroll
            for (int round = 0; round < Pass::kRounds; ++round) {
                const int offset = pass.template offset<float>(sums, round);
                totals[round] += ck::bit_cast<ck::fp32x8_t>(sums.load<8>(offset));
            }
        }
        const Rows gradient = pass.template rows_of<T>(args.gradient, pass.head);
#pragma unroll
        for (int round = 0; round < Pass::kRounds; ++round) {
            const ck::fp32x8_t total = totals[round] * args.factor;
            Words<4> words;
#pragma unroll
            for (int word = 0; word < 4; ++word) {
                words[word] = round_pair<T>(total[2 * word], total[2 * word + 1]);
            }
            gradient.store(pass.template offset<T>(gradient, round), words);
        }
    }
};

} // namespace sparge::attention::backward
