// Packs the key mask into bits, so that a single lane can tell what a tile's queries see.
#pragma once

#include "kernels/predict/wave.hpp"

namespace sparge::prediction {

struct KeyBitsKernel : WaveKernel<KeyBitsArgs> {
    CK_TILE_DEVICE static void run(const Args& args) {
        const uint32_t blocks = args.keys.blocks();
        const uint8_t* mask = args.key_mask + blockIdx.x / blocks * args.key_mask_stride;
        const index_t first_key = blockIdx.x % blocks * args.keys.block_n;
        const index_t end_key = min(first_key + args.keys.block_n, args.keys.seq_k);
        KeyBits bits;
        static_for<0, 2, 1>{}([&](auto word) {
            const index_t key = first_key + word * kWaveSize + lane();
            bits.words[word] = ballot(key < end_key && mask[key] != 0);
        });
        if (lane() == 0) {
            args.key_bits[blockIdx.x] = bits;
        }
    }
};

} // namespace sparge::prediction
