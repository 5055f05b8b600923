// The mean of a head's real keys, from the means of its blocks. One that is not finite counts as 0.
#pragma once

#include "kernels/predict/strided_source.hpp"
#include "kernels/predict/token_set.hpp"

namespace sparge::prediction {

template <index_t kHeadDim>
struct KMeanKernel : WaveKernel<KMeanArgs> {
    using Slice = WaveTile<kHeadDim>;
    using PerChannel = typename Slice::PerChannel;

    template <typename Source = StridedSource>
    CK_TILE_DEVICE static void run(const Args& args, uint32_t item = blockIdx.x,
                                   const Source& source = {}) {
        const index_t blocks = args.keys.blocks();
        const RealKeys keys(args.key_bits, item / args.heads_k, args.keys, source.first_real);
        const float* pooled = args.pooled + int64_t{item} * blocks * kHeadDim;

        // The second round adds the mean of what the first left over. That makes the mean of
        // constant keys exact: the least error would turn their zeros into equal directions.
        auto mean = filled<PerChannel>(0.0f);
#pragma nounroll
        for (index_t round = 0; round < 2; ++round) {
            refine(mean, pooled, blocks, keys);
        }
        Slice::store_channels(args.centre + int64_t{item} * kHeadDim, mean);
    }

    CK_TILE_DEVICE static void refine(PerChannel& mean, const float* pooled, index_t blocks,
                                      const RealKeys& keys) {
        auto sum = filled<PerChannel>(0.0f);
        float tokens = 0.0f;
        for (index_t start = 0; start < blocks; start += Slice::kRows) {
            const auto means =
                load_tile(Slice::window(pooled + int64_t{start} * kHeadDim, blocks - start));
            typename Slice::PerRow sizes;
            sweep_tile(sizes, [&](auto row) {
                const index_t block = start + Slice::row_number(row);
                sizes(row) = block < blocks ? keys.of_block(block).size() : 0;
                tokens += sizes[row];
            });
            Slice::sweep([&](auto element, auto row, auto channel) {
                sum(channel) += sizes[row] * (finite_or_zero(means[element]) - mean[channel]);
            });
        }
        block_tile_reduce_xor_sync(sum, Sum{});
        // Each block was counted by kChannelLanes lanes.
        tokens = fmaxf(wave_reduce(tokens, Sum{}) / Slice::kChannelLanes, 1.0f);
        tile_elementwise_inout([&](float& channel, float rest) { channel += rest / tokens; }, mean,
                               sum);
    }
};

} // namespace sparge::prediction
