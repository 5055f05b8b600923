// The mean query of each KV head, by which fill weights the keys within a group, and how far
// the queries lie from it.
#pragma once

#include "kernels/predict/strided_source.hpp"

namespace sparge::prediction {

template <typename T, index_t kHeadDim>
struct MeanQueryKernel : WaveKernel<MeanQueryArgs> {
    template <typename Source = StridedSource>
    CK_TILE_DEVICE static void run(const Args& args, uint32_t item = blockIdx.x,
                                   const Source& = {}) {
        const uint32_t batch = item / args.heads_k;
        const index_t first_head = item % args.heads_k * args.group_heads;
#pragma nounroll
        for (index_t channel = lane(); channel < kHeadDim; channel += kWaveSize) {
            float sum = 0.0f, squares = 0.0f;
#pragma nounroll
            for (index_t head = first_head; head < first_head + args.group_heads; ++head) {
#pragma unroll 8
                for (index_t i = 0; i < kMeanQueryRows; ++i) {
                    const int64_t row = uint64_t(2 * i + 1) * args.seq_q / (2 * kMeanQueryRows);
                    const T* query = token_of<T>(args.q, batch, head, row);
                    const float value = finite_or_zero(type_convert<float>(query[channel]));
                    sum += value;
                    squares += value * value;
                }
            }
            const float rows = kMeanQueryRows * args.group_heads, mean = sum / rows;
            const int64_t place = int64_t{item} * kHeadDim + channel;
            args.mean_query[place] = finite_or_zero(mean * (args.scale * log2e_v<float>));
            if (args.deviation) {
                const float variance = fmaxf(squares / rows - mean * mean, 0.0f);
                args.deviation[place] =
                    finite_or_zero(args.scale * __builtin_amdgcn_sqrtf(variance));
            }
        }
    }
};

} // namespace sparge::prediction
