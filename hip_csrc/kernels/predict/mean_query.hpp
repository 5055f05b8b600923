// The mean query of each KV head, by which fill weights the keys within a group.
#pragma once

#include "kernels/predict/wave.hpp"

namespace sparge::prediction {

template <typename T, index_t kHeadDim>
struct MeanQueryKernel : WaveKernel<MeanQueryArgs> {
    CK_TILE_DEVICE static void run(const Args& args) {
        const uint32_t batch = blockIdx.x / args.heads_k;
        const index_t first_head = blockIdx.x % args.heads_k * args.group_heads;
#pragma nounroll
        for (index_t channel = lane(); channel < kHeadDim; channel += kWaveSize) {
            float sum = 0.0f;
#pragma nounroll
            for (index_t head = first_head; head < first_head + args.group_heads; ++head) {
#pragma unroll 8
                for (index_t i = 0; i < kMeanQueryRows; ++i) {
                    const int64_t row = uint64_t(2 * i + 1) * args.seq_q / (2 * kMeanQueryRows);
                    const T* query = token_of<T>(args.q, batch, head, row);
                    sum += finite_or_zero(type_convert<float>(query[channel]));
                }
            }
            const float mean_query =
                sum / (kMeanQueryRows * args.group_heads) * (args.scale * log2e_v<float>);
            args.mean_query[int64_t{blockIdx.x} * kHeadDim + channel] = finite_or_zero(mean_query);
        }
    }
};

} // namespace sparge::prediction
