// Combines the results of a list's splits. Each enters the softmax as one key, scored by its lse.
#pragma once

#include <cfloat>

#include "gather_args.hpp"
#include "pipelines/tile_scores.hpp"
#include "pipelines/token_rows.hpp"

namespace sparge::attention {

template <class T>
struct CombineKernel {
    using Args = CombineArgs;

    static constexpr int kThreads = kCombineThreads;
    static constexpr int kMinWavesPerSimd = 4;

    static CK_TILE_DEVICE void run(const Args& args) {
        const uint32_t parts = ck::integer_divide_ceil(args.value_dim, kCombinedChannels);
        const uint32_t rows = args.heads_q * args.seq_q;
        const uint32_t batch = blockIdx.x / parts / rows, row = blockIdx.x / parts % rows;
        const int channel = blockIdx.x % parts * kCombinedChannels + lane_id() * 4;
        const auto partial = [&](int split) { // lanes and turns past the last split repeat it
            return (int64_t{batch} * args.splits + ck::min(split, args.splits - 1)) * rows + row;
        };

        const float given = args.lses[partial(lane_id())];
        const float score = int(lane_id()) < args.splits ? given : -INFINITY;
        const float largest = __builtin_fmaxf(Wave::across_row(score, Larger{}), -FLT_MAX);
        const float weight = __builtin_amdgcn_exp2f((score - largest) * float(M_LOG2E));
        const float total = Wave::across_row(weight, std::plus<float>{});
        const float share = total == 0 ? 0 : weight * __builtin_amdgcn_rcpf(total);

        const float* outs = args.outs + ck::min(channel, args.value_dim - 4);
        ck::fp32x4_t sum = {};
        for (int first = 0; first < args.splits; first += kInFlight) {
#pragma unroll
            for (int turn = 0; turn < kInFlight; ++turn) {
                const Words<4> words = load_words<4>(outs + partial(first + turn) * args.value_dim);
                const int bits = __builtin_amdgcn_readlane(ck::bit_cast<int>(share), first + turn);
                sum += ck::bit_cast<float>(bits) * ck::bit_cast<ck::fp32x4_t>(words);
            }
        }

        const uint32_t head = row / args.seq_q, query = row % args.seq_q;
        if (channel < args.value_dim) {
            store_words<2>(TokenRows<T>(args.out, batch, head, channel)[query],
                           Words<2>{round_pair<T>(sum[0], sum[1]), round_pair<T>(sum[2], sum[3])});
        }
        if (channel == 0) {
            *TokenRows<float>(args.lse, batch, head)[query] =
                largest + __builtin_amdgcn_logf(total) * float(M_LN2);
        }
    }

private:
    using Wave = WaveShape</*Size=*/1, /*Rows=*/1>; // all lanes share the row

    static constexpr int kInFlight = 4;
    static_assert(kMaxSplits == kWaveSize && kMaxSplits % kInFlight == 0);
};

} // namespace sparge::attention
