// V in fp8, in two passes: the peaks of each block, and then, given the scales, its values.
#pragma once

#include "kernels/prediction/pooling.hpp"
#include "kernels/prediction/quantising.hpp"

namespace sparge::prediction {

template <typename T, index_t kHeadDim>
struct VStatsKernel : WaveKernel<VStatsArgs> {
    using Slice = WaveTile<kHeadDim, 8>;
    using Block = TokenBlock<T, Slice>;

    CK_TILE_DEVICE static void run(const Args& args) {
        const KeyBlockPlace place(args.seq_k);
        const auto block = place.block_of<Block>(args.v, args);
        if (args.peaks) {
            find_peaks(block, args.peaks + int64_t{blockIdx.x} * kHeadDim);
        } else {
            quantise(block, args.v_scale + int64_t{place.sequence} * kHeadDim,
                     args.v8 + int64_t{blockIdx.x} * kHeadDim * kBlockN);
        }
    }

    CK_TILE_DEVICE static void find_peaks(const Block& block, float* target) {
        auto peaks = filled<typename Slice::PerChannel>(0.0f);
        block.for_each_slice([&](index_t, const auto& values) {
            Slice::sweep([&](auto element, auto, auto channel) {
                peaks(channel) = Peak{}(peaks[channel], values[element]);
            });
        });
        block_tile_reduce_xor_sync(peaks, Max{});
        Slice::store_channels(target, peaks);
    }

    // The whole tile is written, with zeros past the end of the sequence.
    CK_TILE_DEVICE static void quantise(const Block& block, const float* scales, uint8_t* tile) {
        const auto inverses = tile_elementwise_in(inverse_of, Slice::load_channels(scales));
#pragma nounroll
        for (index_t start = 0; start < kBlockN; start += Slice::kRows) {
            const auto values =
                start < block.rows ? block.load(start) : filled<typename Block::Values>(0.0f);
            store_fp8_transposed<Slice>(tile + start, values, inverses);
        }
    }
};

} // namespace sparge::prediction
