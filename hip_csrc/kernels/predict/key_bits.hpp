// Packs the key mask into bits, so that a single lane can tell what a tile's queries see.
#pragma once

#include "kernels/predict/wave.hpp"

namespace sparge::prediction {

struct KeyBitsKernel : WaveKernel<KeyBitsArgs> {
    CK_TILE_DEVICE static void run(const Args& args) {
        const uint32_t blocks = cdiv(args.seq_k, kBlockN);
        const uint8_t* mask = args.key_mask + blockIdx.x / blocks * args.key_mask_stride;
        KeyBits bits;
        static_for<0, kBlockN / kWaveSize, 1>{}([&](auto word) {
            const index_t key = blockIdx.x % blocks * kBlockN + word * kWaveSize + lane();
            bits.words[word] = ballot(key < args.seq_k && mask[key] != 0);
        });
        if (lane() == 0) {
            args.key_bits[blockIdx.x] = bits;
        }
    }
};

} // namespace sparge::prediction
