// V in fp8, in two passes: each block's largest magnitudes, then, given the scales, its values.
#pragma once

#include "kernels/predict/pooling.hpp"
#include "kernels/predict/quantising.hpp"

namespace sparge::prediction {

template <typename T, index_t kHeadDim>
struct VStatsKernel : WaveKernel<VStatsArgs> {
    using Slice = WaveTile<kHeadDim, 8>;
    using Block = TokenBlock<Slice, StridedTokens<T>>;

    CK_TILE_DEVICE static void run(const Args& args) {
        const KeyBlockPlace place(args.keys, blockIdx.x);
        const auto block = place.block_of<T, Slice>(args.v, args, StridedSource{});
        if (args.amax) {
            find_amax({block}, args.amax + int64_t{blockIdx.x} * kHeadDim);
        } else {
            quantise(block, args.v_scale + int64_t{place.sequence} * kHeadDim,
                     args.v8 + int64_t{blockIdx.x} * kHeadDim * args.keys.block_n,
                     args.keys.block_n);
        }
    }

    // A value that is not finite becomes fp8's NaN at any scale, and must not spoil the others.
    CK_TILE_DEVICE static void find_amax(const FinitePart<Block>& block, float* target) {
        auto amax = filled<typename Slice::PerChannel>(0.0f);
        block.for_each_slice([&](index_t, const auto& values) {
            Slice::sweep([&](auto element, auto, auto channel) {
                amax(channel) = AbsMax{}(amax[channel], values[element]);
            });
        });
        block_tile_reduce_xor_sync(amax, Max{});
        Slice::store_channels(target, amax);
    }

    // The whole tile is written, with zeros past the end of the sequence.
    CK_TILE_DEVICE static void quantise(const Block& block, const float* scales, uint8_t* tile,
                                        index_t block_n) {
        const auto inverses = tile_elementwise_in(inverse_of, Slice::load_channels(scales));
#pragma nounroll
        for (index_t start = 0; start < block_n; start += Slice::kRows) {
            const auto values =
                start < block.rows ? block.load(start) : filled<typename Block::Values>(0.0f);
            store_fp8_transposed<Slice>(tile + start, block_n, values, inverses);
        }
    }
};

} // namespace sparge::prediction
