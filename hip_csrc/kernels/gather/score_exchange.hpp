// How the waves of a workgroup add up their slices' parts of a tile's products.
#pragma once

#include "kernels/gather/loaders.hpp"

namespace sparge::attention {

// Every wave must call `post` and then `collect`, once for each tile.
template <class C>
class ScoreExchange {
    using Sums = Panel<float, typename C::Shape>;
    using Piece = ck::fp32x4_t;

public:
    // From `collect` to the next `post`, the wave has this memory to itself.
    CK_TILE_DEVICE LdsByte* latent_stage() const { return memory_of(wave_); }

    CK_TILE_DEVICE void post(const Sums& products) const {
#pragma unroll
        for (int piece = 0; C::kWaves > 1 && piece < 4; ++piece) {
            posted(wave_, piece) = ck::bit_cast<Words<4>>(products.pieces[piece]);
        }
    }

    // It adds in pairs, so that all waves get the same bits.
    CK_TILE_DEVICE void collect(Sums& products) const {
        if constexpr (C::kWaves > 1) {
            lds_barrier();
#pragma unroll
            for (int piece = 0; piece < 4; ++piece) {
                Piece parts[C::kWaves] = {products.pieces[piece]};
#pragma unroll
                for (int other = 1; other < C::kWaves; ++other) {
                    const Words<4> words = posted(wave_ ^ other, piece);
                    parts[other] = ck::bit_cast<Piece>(words);
                }
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    float sum = parts[0][i] + parts[1][i];
                    if constexpr (C::kWaves == 4) {
                        sum += parts[2][i] + parts[3][i];
                    }
                    products.pieces[piece][i] = sum;
                }
            }
            lds_barrier();
        }
    }

private:
    static CK_TILE_DEVICE LdsByte* memory_of(int wave) {
        constexpr int kBytes = ck::max<int>(kWaveSize * sizeof(Sums), LatentStage<C>::kBytes);
        __shared__ __attribute__((aligned(16))) char memory[C::kWaves][kBytes];
        return (LdsByte*)memory[wave];
    }

    static CK_TILE_DEVICE auto& posted(int wave, int piece) {
        return lds_words<4>(memory_of(wave) + (piece * kWaveSize + lane_id()) * sizeof(Piece));
    }

    const int wave_ = C::wave();
};

} // namespace sparge::attention
