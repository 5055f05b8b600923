// How a wave's slice of Q, K and V becomes operands of 16 x 16 MFMAs.
//
// No two waves of a workgroup need the same bytes, so K and V go straight to registers. A lane
// whose channels lie past the head's end loads its last ones again. They meet zeros in Q, or are
// not stored.
#pragma once

#include "kernels/gather/key_queue.hpp"
#include "pipelines/token_rows.hpp"

namespace sparge::attention {

// A lane's channels of one query or key. The quarters take turns, 16 bytes at a time.
template <class C>
struct ScoreChannels {
    static constexpr int kPieces = C::kDim / 32;
    static constexpr int kPeWords = ck::max(C::kPeDim / 8, 2);
    static constexpr int kOperands = (C::kDim + C::kPeDim) / 16;

    Words<4> pieces[kPieces];
    Words<kPeWords> pe;

    static CK_TILE_DEVICE int channel(int piece) {
        return C::wave() * C::kDim + piece * 32 + quarter() * 8;
    }
    static CK_TILE_DEVICE int pe_channel() {
        return C::wave() * C::kPeDim + quarter() * (C::kPeDim / 4);
    }

    CK_TILE_DEVICE Words<2> operand(int i) const {
        const int word = i % 2 * 2;
        return i < 2 * kPieces ? Words<2>{pieces[i / 2][word], pieces[i / 2][word + 1]}
                               : Words<2>{pe[word], pe[word + 1]};
    }
};

// Loads those channels, of q and q_pe or of k and k_pe.
template <class C>
class ScoreLoader {
    using T = typename C::Element;
    using Channels = ScoreChannels<C>;

public:
    CK_TILE_DEVICE ScoreLoader(const GatherArgs& args, const AttentionOperand& x,
                               const AttentionOperand& x_pe, int batch, int head) {
#pragma unroll
        for (int piece = 0; piece < kSources; ++piece) {
            const int channel = Channels::channel(piece);
            sources_[piece] = {x, batch, head,
                               C::kLatent ? channel : ck::min(channel, args.dim - 8)};
        }
        const int last = ck::max(args.pe_dim - 2 * Channels::kPeWords, 0);
        pe_ = {x_pe, batch, head, ck::min(Channels::pe_channel(), last)};
    }

    CK_TILE_DEVICE void request(Channels& channels, uint32_t token) const {
#pragma unroll
        for (int piece = 0; piece < Channels::kPieces; ++piece) {
            channels.pieces[piece] = load_words<4>(C::kLatent ? sources_[0][token] + piece * 32
                                                              : sources_[piece][token]);
        }
        if constexpr (C::kPeDim > 0) {
            channels.pe = load_words<Channels::kPeWords>(pe_[token]);
        }
    }

private:
    static constexpr int kSources = C::kLatent ? 1 : Channels::kPieces;

    TokenRows<T> sources_[kSources];
    TokenRows<T> pe_;
};

// A lane's part of a strip of V: the four keys of its quarter, in one of the slice's 16 chunks of
// adjacent channels.
template <class C>
struct ValueStrip {
    static constexpr int kChunk = C::kValueDim / 16;

    Words<kChunk / 2> keys[4];

    // The latent form is free to choose, and takes the order that makes a row's stores adjacent.
    static constexpr int chunk_in_lane(uint32_t lane) {
        return C::kLatent ? lane % 4 * 4 + lane / 4 : lane;
    }
    static CK_TILE_DEVICE int channel(uint32_t lane) {
        return C::wave() * C::kValueDim + chunk_in_lane(lane) * kChunk;
    }

    // The four keys of one of the chunk's channels.
    CK_TILE_DEVICE Words<2> operand(int channel) const {
        const auto pair = [&](int key) {
            return zip_halves(keys[key][channel / 2], keys[key + 1][channel / 2], channel % 2);
        };
        return {pair(0), pair(2)};
    }
};

template <class C>
class ValueGatherer {
    using Strip = ValueStrip<C>;

public:
    CK_TILE_DEVICE ValueGatherer(const GatherArgs& args, int batch, int head)
        : source_(args.v, batch, head,
                  ck::min(Strip::channel(lane_in_quarter()), args.value_dim - Strip::kChunk)) {}

    CK_TILE_DEVICE void request(Strip& strip, Words<4> tokens) const {
#pragma unroll
        for (int key = 0; key < 4; ++key) {
            strip.keys[key] = load_words<Strip::kChunk / 2>(source_[tokens[key]]);
        }
    }

private:
    TokenRows<typename C::Element> source_;
};

// In the latent form, a strip of K becomes one of V on a way through the wave's own part of LDS.
template <class C>
struct LatentStage {
    static constexpr int kPitch = 17 * 16; // the padding puts a chunk's keys on different banks
    static constexpr int kBytes = C::kLatent ? 16 * kPitch : 0;

    static CK_TILE_DEVICE void pass(const ScoreChannels<C>& keys, ValueStrip<C>& values,
                                    LdsByte* stage) {
#pragma unroll
        for (int piece = 0; piece < 4; ++piece) { // it holds the chunk of lane 4 * quarter + piece
            lds_words<4>(stage + lane_in_quarter() * kPitch + column(4 * quarter()) +
                         column(piece)) = keys.pieces[piece];
        }
        lanes_exchange();
#pragma unroll
        for (int key = 0; key < 4; ++key) {
            values.keys[key] =
                lds_words<4>(stage + (4 * quarter() + key) * kPitch + column(lane_in_quarter()));
        }
        lanes_exchange();
    }

private:
    // The banks serve a read's lanes 0 to 3 of one quarter with lanes 4 to 7 of the next.
    static constexpr int column(uint32_t lane) {
        return (lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2) * 16;
    }
};

} // namespace sparge::attention
