// The mean and the self-similarity of each block of K, and the block in int8.
#pragma once

#include "kernels/predict/pooling.hpp"
#include "kernels/predict/quantising.hpp"

namespace sparge::prediction {

template <typename T, index_t kHeadDim, bool kQuantises>
struct KStatsKernel : WaveKernel<KStatsArgs> {
    using Slice = WaveTile<kHeadDim>;

    template <typename Source = StridedSource>
    CK_TILE_DEVICE static void run(const Args& args, uint32_t item = blockIdx.x,
                                   const Source& source = {}) {
        const KeyBlockPlace place(args.keys, item);
        auto keys = place.block_of<T, Slice>(args.k, args, source);
        if (args.centre) {
            keys.centre = Slice::load_channels(args.centre + int64_t{place.sequence} * kHeadDim);
        }

        const bool quantises = kQuantises && args.k8;
        float amax = 0.0f;
        const auto stats = pool(keys, args.similarity != nullptr, [&](index_t, const auto& values) {
            if (quantises) {
                const auto rotated = rotate<Slice>(values);
                Slice::sweep(
                    [&](auto element, auto, auto) { amax = AbsMax{}(amax, rotated[element]); });
            }
        });
        if (args.pooled) {
            Slice::store_channels(args.pooled + int64_t{item} * kHeadDim, stats.mean);
        }
        if (args.similarity && lane() == 0) {
            args.similarity[item] = stats.similarity;
        }
        if constexpr (kQuantises) {
            if (quantises) {
                // int8 has no NaN, so the scale carries it to the block's scores.
                const float scale = wave_reduce(amax, Max{}) * (1.0f / kInt8Max);
                quantise(args, item, place, keys, all_finite(stats.mean) ? scale : kNan);
            }
        }
    }

    // The scale needs the whole block, which is too large for a wave's registers: read it again.
    template <typename Block>
    CK_TILE_DEVICE static void quantise(const Args& args, uint32_t item, const KeyBlockPlace& place,
                                        const Block& keys, float scale) {
        int8_t* k8 =
            args.k8 + (int64_t{place.sequence} * args.keys.seq_k + place.first_key) * kHeadDim;
        keys.for_each_slice([&](index_t start, const auto& values) {
            store_int8<Slice>(k8 + start * kHeadDim, keys.rows - start, rotate<Slice>(values),
                              filled<typename Slice::PerRow>(scale));
        });
        if (lane() == 0) {
            args.k_scale[item] = scale;
        }
    }
};

} // namespace sparge::prediction
