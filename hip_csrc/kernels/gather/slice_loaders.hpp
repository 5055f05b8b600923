// How a wave's slice of Q, K and V becomes operands of 16 x 16 MFMAs.
//
// No two waves of a workgroup need the same bytes, so K and V go straight to registers. A lane
// whose channels lie past the head's end loads its last ones again. They meet zeros in Q, or are
// not stored.
#pragma once

#include "kernels/gather/key_queue.hpp"
#include "pipelines/token_rows.hpp"

namespace sparge::attention {

// A lane's part of a slice of `Dim` channels of one query or key, in pieces of up to 8 channels.
// The quarters take turns, `Adjacent` pieces at a time.
template <class C, class T, int Dim, int Adjacent = 1>
struct Slice {
    using Element = T;

    static constexpr int kChannels = Dim == 16 ? 4 : 8; // of a piece
    static constexpr int kWords = kChannels * sizeof(T) / 4;
    static constexpr int kPieces = Dim / (4 * kChannels);

    Words<kWords> pieces[ck::max(kPieces, 1)];

    // Among the slice's pieces.
    static constexpr int place(uint32_t piece, uint32_t quarter) {
        return (piece / Adjacent * 4 + quarter) * Adjacent + piece % Adjacent;
    }
    static CK_TILE_DEVICE int channel(int piece) {
        return C::wave() * Dim + place(piece, quarter()) * kChannels;
    }

    // Four channels.
    CK_TILE_DEVICE Words<sizeof(T)> operand(int i) const {
        Words<sizeof(T)> four;
#pragma unroll
        for (int word = 0; word < sizeof(T); ++word) {
            four[word] = pieces[4 * i / kChannels][i * sizeof(T) % kWords + word];
        }
        return four;
    }

    CK_TILE_DEVICE void clear_from(int dim) {
#pragma unroll
        for (int piece = 0; piece < kPieces; ++piece) {
            pieces[piece] &= -(channel(piece) < dim);
        }
    }
};

// With `Whole`, the head is known to have all the channels.
template <class Own, bool Whole = false>
class SliceLoader {
public:
    CK_TILE_DEVICE SliceLoader(const AttentionOperand& operand, int batch, int head, int dim) {
        const int last = Whole ? INT32_MAX : ck::max(dim - Own::kChannels, 0);
        const int first = ck::min(Own::channel(0), last);
        source_ = {operand, batch, head, first};
#pragma unroll
        for (int piece = 0; piece < Own::kPieces; ++piece) {
            distances_[piece] = Whole ? Own::place(piece, 0) * Own::kChannels
                                      : ck::min(Own::channel(piece), last) - first;
        }
    }

    CK_TILE_DEVICE void request(Own& slice, uint32_t token) const {
        const char* start = reinterpret_cast<const char*>(source_[token]);
        uint32_t bytes = sizeof(typename Own::Element);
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
    TokenRows<typename Own::Element> source_;
    uint32_t distances_[ck::max(Own::kPieces, 1)]; // of the pieces, in channels
};

// All of a lane's channels that enter a score.
template <class C, class T = typename C::Element, class Pe = T>
struct ScoreChannels {
    static constexpr int kOperands = (C::kDim + C::kPeDim) / 16;

    Slice<C, T, C::kDim, C::kAdjacent> main;
    Slice<C, Pe, C::kPeDim> pe;

    CK_TILE_DEVICE Words<2> operand(int i) const {
        return i < C::kDim / 16 ? main.operand(i) : pe.operand(i - C::kDim / 16);
    }
};

template <class C>
using StoredChannels = ScoreChannels<C, typename C::Stored, typename C::StoredPe>;

// Loads those, of q and q_pe or of k and k_pe.
template <class C, class Channels>
class ScoreLoader {
public:
    CK_TILE_DEVICE ScoreLoader(const GatherArgs& args, const AttentionOperand& x,
                               const AttentionOperand& x_pe, int batch, int head)
        : main_(x, batch, head, args.dim), pe_(x_pe, batch, head, args.pe_dim) {}

    CK_TILE_DEVICE void request(Channels& channels, uint32_t token) const {
        main_.request(channels.main, token);
        pe_.request(channels.pe, token);
    }

private:
    SliceLoader<decltype(Channels::main), /*Whole=*/C::kLatent> main_;
    SliceLoader<decltype(Channels::pe)> pe_;
};

// A lane's part of a strip of V: the four keys of its quarter, in one of the slice's 16 chunks of
// adjacent channels.
template <class C, class T = typename C::Element>
struct ValueStrip {
    static constexpr int kChunk = C::kValueDim / 16;
    static constexpr int kWords = kChunk * sizeof(T) / 4;

    Words<kWords> keys[4];

    // The latent form is free to choose, and takes the order that makes a row's stores adjacent.
    static constexpr int chunk_in_lane(uint32_t lane) {
        return C::kLatent ? decltype(ScoreChannels<C>::main)::place(lane % 4, lane / 4) : lane;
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
    using Strip = ValueStrip<C, typename C::Stored>;

public:
    CK_TILE_DEVICE ValueGatherer(const GatherArgs& args, int batch, int head)
        : source_(args.v, batch, head,
                  ck::min(Strip::channel(lane_in_quarter()), args.value_dim - Strip::kChunk)) {}

    CK_TILE_DEVICE void request(Strip& strip, Words<4> tokens) const {
#pragma unroll
        for (int key = 0; key < 4; ++key) {
            strip.keys[key] = load_words<Strip::kWords>(source_[tokens[key]]);
        }
    }

private:
    TokenRows<typename C::Stored> source_;
};

// In the latent form, a strip of K becomes one of V on a way through the wave's own part of LDS.
template <class C>
struct LatentStage {
    static constexpr int kPitch = 17 * 16; // the padding puts a chunk's keys on different banks
    static constexpr int kBytes = C::kLatent ? 16 * kPitch : 0;

    static CK_TILE_DEVICE void pass(const Words<2>* keys, ValueStrip<C>& values, LdsByte* stage) {
#pragma unroll
        for (int piece = 0; piece < 4; ++piece) { // it holds the chunk of lane 4 * quarter + piece
            lds_words<4>(stage + lane_in_quarter() * kPitch + column(4 * quarter()) +
                         column(piece)) =
                __builtin_shufflevector(keys[2 * piece], keys[2 * piece + 1], 0, 1, 2, 3);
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
