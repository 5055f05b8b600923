// The fp8 scale of each channel of V, from the largest magnitudes in its blocks.
#pragma once

#include "kernels/predict/quantising.hpp"

namespace sparge::prediction {

template <index_t kHeadDim>
struct VScaleKernel : WaveKernel<VScaleArgs> {
    using Slice = WaveTile<kHeadDim>;

    CK_TILE_DEVICE static void run(const Args& args) {
        const float* amax = args.amax + int64_t{blockIdx.x} * args.blocks_k * kHeadDim;
        auto scales = filled<typename Slice::PerChannel>(0.0f);
        for (index_t start = 0; start < args.blocks_k; start += Slice::kRows) {
            // Rows past the last block read as zeros.
            const auto slice =
                load_tile(Slice::window(amax + int64_t{start} * kHeadDim, args.blocks_k - start));
            Slice::sweep([&](auto element, auto, auto channel) {
                scales(channel) = fmaxf(scales[channel], slice[element] * (1.0f / kFp8Max));
            });
        }
        block_tile_reduce_xor_sync(scales, Max{});
        Slice::store_channels(args.v_scale + int64_t{blockIdx.x} * kHeadDim, scales);
    }
};

} // namespace sparge::prediction
