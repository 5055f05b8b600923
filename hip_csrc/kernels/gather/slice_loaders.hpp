// How a wave's slice of Q, K and V becomes operands of 16 x 16 MFMAs.
//
// No two waves of a workgroup need the same bytes, so K and V go straight to registers. A lane
// whose channels lie past the head's end loads its last ones again. They meet zeros in Q, or are
// not stored.
#pragma once

#include "kernels/gather/key_queue.hpp"
#include "pipelines/token_rows.hpp"

namespace sparge::attention {

// A lane's part of a slice of `Dim` channels of one query or key. The quarters take turns, a piece
// of up to 16 bytes at a time.
template <class C, int Dim>
struct Slice {
    static constexpr int kWords = Dim == 16 ? 2 : 4; // of a piece
    static constexpr int kPieces = Dim / (8 * kWords);

    Words<kWords> pieces[ck::max(kPieces, 1)];

    static CK_TILE_DEVICE int channel(int piece) {
        return C::wave() * Dim + (4 * piece + quarter()) * 2 * kWords;
    }

    CK_TILE_DEVICE Words<2> operand(int i) const {
        const auto& piece = pieces[2 * i / kWords];
        return {piece[2 * i % kWords], piece[2 * i % kWords + 1]};
    }

    CK_TILE_DEVICE void clear_from(int dim) {
#pragma unroll
        for (int piece = 0; piece < kPieces; ++piece) {
            pieces[piece] &= -(channel(piece) < dim);
        }
    }
};

// With `Whole`, the head is known to have all the channels.
template <class C, int Dim, bool Whole = false>
class SliceLoader {
    using Own = Slice<C, Dim>;

public:
    CK_TILE_DEVICE SliceLoader(const AttentionOperand& operand, int batch, int head, int dim) {
        const int last = Whole ? INT32_MAX : ck::max(dim - 2 * Own::kWords, 0);
        const int first = ck::min(Own::channel(0), last);
        source_ = {operand, batch, head, first};
#pragma unroll
        for (int piece = 0; piece < Own::kPieces; ++piece) {
            distances_[piece] =
                Whole ? piece * 8 * Own::kWords : ck::min(Own::channel(piece), last) - first;
        }
    }

    CK_TILE_DEVICE void request(Own& slice, uint32_t token) const {
        const char* start = reinterpret_cast<const char*>(source_[token]);
        uint32_t bytes = sizeof(typename C::Element);
        if constexpr (!Whole) { // multiplied ahead of the loop, a distance would take two registers
            asm volatile("" : "+s"(bytes));
        }
#pragma unroll
        for (int piece = 0; piece < Own::kPieces; ++piece) {
            slice.pieces[piece] =
                load_words<Own::kWords>(start + uint64_t{distances_[piece]} * bytes);
        }
    }

private:
    TokenRows<typename C::Element> source_;
    uint32_t distances_[ck::max(Own::kPieces, 1)]; // of the pieces, in channels
};

// All of a lane's channels that enter a score.
template <class C>
struct ScoreChannels {
    static constexpr int kOperands = (C::kDim + C::kPeDim) / 16;

    Slice<C, C::kDim> main;
    Slice<C, C::kPeDim> pe;

    CK_TILE_DEVICE Words<2> operand(int i) const {
        return i < C::kDim / 16 ? main.operand(i) : pe.operand(i - C::kDim / 16);
    }
};

// Loads those, of q and q_pe or of k and k_pe.
template <class C>
class ScoreLoader {
public:
    CK_TILE_DEVICE ScoreLoader(const GatherArgs& args, const AttentionOperand& x,
                               const AttentionOperand& x_pe, int batch, int head)
        : main_(x, batch, head, args.dim), pe_(x_pe, batch, head, args.pe_dim) {}

    CK_TILE_DEVICE void request(ScoreChannels<C>& channels, uint32_t token) const {
        main_.request(channels.main, token);
        pe_.request(channels.pe, token);
    }

private:
    SliceLoader<C, C::kDim, /*Whole=*/C::kLatent> main_;
    SliceLoader<C, C::kPeDim> pe_;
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
                         column(piece)) = keys.main.pieces[piece];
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
