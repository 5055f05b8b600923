// How the waves of a workgroup add up their slices' parts of a tile's products.
#pragma once

#include "kernels/gather/slice_loaders.hpp"
#include "pipelines/tile_scores.hpp"

namespace sparge::attention {

// All waves `post` their parts and meet at a barrier. Then each may `collect` its own share of the
// tile and `trade` the weights of that. If they do not, or that fails, each must `collect_all`.
template <class C>
class ScoreExchange {
    using Sums = Panel<float, typename C::Shape>;
    using Weights = TileWeights<C>;
    using Piece = ck::fp32x4_t;

public:
    // A share is so many pieces of the panel, all in one row of each lane.
    static constexpr int kShare = 4 / C::kWaves;

    CK_TILE_DEVICE int own_row() const { return row_of(wave_); }

    // Until it next posts, a wave that has its weights has this memory to itself.
    CK_TILE_DEVICE LdsByte* latent_stage() const { return memory_of(wave_); }

    CK_TILE_DEVICE void post(const Sums& products) const {
#pragma unroll
        for (int piece = 0; piece < 4; ++piece) {
            posted(wave_, piece) = ck::bit_cast<Words<4>>(products.pieces[piece]);
        }
    }

    // Into the panel's first pieces.
    CK_TILE_DEVICE void collect(Sums& products) const {
#pragma unroll
        for (int piece = 0; piece < kShare; ++piece) {
            products.pieces[piece] = total(wave_ * kShare + piece);
        }
    }

    CK_TILE_DEVICE void collect_all(Sums& products) const {
#pragma unroll
        for (int piece = 0; piece < 4; ++piece) {
            products.pieces[piece] = total(piece);
        }
        lds_barrier();
    }

    // Turns the weights of a share into those of the tile. It fails, in all waves, if any sum is
    // NaN.
    CK_TILE_DEVICE bool trade(Weights& weights) const {
#pragma unroll
        for (int piece = 0; piece < kShare; ++piece) {
            lds_words<2>(traded(wave_ * kShare + piece)) = weights.panels[0].operand(piece);
        }
        lds_words<1>(traded_sum(wave_)) = ck::bit_cast<int32_t>(weights.sums[0]);
        lds_barrier();
#pragma unroll
        for (int wave = 0; wave < C::kWaves; ++wave) {
            const float sum = ck::bit_cast<float>(int32_t{lds_words<1>(traded_sum(wave))[0]});
            float& so_far = weights.sums[row_of(wave)];
            so_far = wave * kShare % C::kStrips ? so_far + sum : sum;
        }
#pragma unroll
        for (int piece = 0; piece < 4; ++piece) {
            const Words<2> words = lds_words<2>(traded(piece));
            weights.panels[0].words[2 * piece] = words[0];
            weights.panels[0].words[2 * piece + 1] = words[1];
        }
        keep_order();
        return !any_lane(__builtin_isunordered(weights.sums[0], weights.sums[C::Shape::kRows - 1]));
    }

private:
    static constexpr int row_of(uint32_t wave) { return wave * kShare / C::kStrips; }

    static CK_TILE_DEVICE LdsByte* memory_of(int wave) {
        constexpr int kBytes = ck::max<int>(kWaveSize * sizeof(Sums), LatentStage<C>::kBytes);
        __shared__ __attribute__((aligned(16))) char memory[C::kWaves][kBytes];
        return (LdsByte*)memory[wave];
    }

    static CK_TILE_DEVICE auto& posted(int wave, int piece) {
        return lds_words<4>(memory_of(wave) + (piece * kWaveSize + lane_id()) * sizeof(Piece));
    }

    static CK_TILE_DEVICE LdsByte* traded(int piece) {
        __shared__ __attribute__((aligned(8))) char memory[4][kWaveSize][8];
        return (LdsByte*)memory[piece][lane_id()];
    }

    static CK_TILE_DEVICE LdsByte* traded_sum(int wave) {
        __shared__ float memory[C::kWaves][kWaveSize];
        return (LdsByte*)&memory[wave][lane_id()];
    }

    // Element by element, since packed additions would hold up the other wave's MFMAs.
    CK_TILE_DEVICE Piece total(int piece) const {
        Piece sum;
#pragma unroll
        for (int wave = 0; wave < C::kWaves; ++wave) {
            const Piece part = ck::bit_cast<Piece>(Words<4>{posted(wave, piece)});
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                sum[i] = wave ? sum[i] + part[i] : part[i];
            }
        }
        return sum;
    }

    const int wave_ = C::wave();
};

} // namespace sparge::attention
