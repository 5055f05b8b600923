// Joins the partial results of a ragged batch's split blocks, in the order of their splits.
#pragma once

#include "kernels/attention/varlen_work.hpp"
#include "pipelines/tile_scores.hpp"
#include "pipelines/token_rows.hpp"

namespace sparge::attention {

// The workgroup of a block's first split does the work. Each lane takes 8 channels of a query.
template <class T, int ValueDim>
class VarlenCombineKernel {
public:
    using Args = VarlenArgs;

    static constexpr int kThreads = attention_threads(kVarlenBlock);
    static constexpr int kMinWavesPerSimd = 4;

    static CK_TILE_DEVICE void run(const Args& args) {
        const VarlenWork work = VarlenWork::schedule(args);
        if (work.is_spare() || work.block.splits == 1 || work.block.split != 0) {
            return;
        }
        const VarlenRequest request = work.request(args);
        for (int query = threadIdx.x / kRowLanes; query < work.queries(request);
             query += kThreads / kRowLanes) {
            combine(args, work, request, query);
        }
    }

private:
    static constexpr int kChannels = 8;
    static constexpr int kRowLanes = ValueDim / kChannels;

    static CK_TILE_DEVICE void combine(const Args& args, const VarlenWork& work,
                                       const VarlenRequest& request, int query) {
        const int channel = threadIdx.x % kRowLanes * kChannels;
        const auto row_of = [&](int token) { return int64_t{token} * args.heads_q + work.head; };
        const TokenRows<T> partials(args.partials.out, 0, work.head, channel);

        float lse[kMostSplits], largest = -__FLT_MAX__;
        Words<kChannels / 2> parts[kMostSplits];
#pragma unroll
        for (int split = 0; split < kMostSplits; ++split) {
            const int token =
                work.first_partial(request, ck::min(split, work.block.splits - 1)) + query;
            parts[split] = load_words<kChannels / 2>(partials[token]);
            const float own = args.partials.lse[row_of(token)];
            lse[split] = split < work.block.splits ? own : -INFINITY;
            largest = __builtin_fmaxf(largest, lse[split]);
        }

        float total = 0, sums[kChannels] = {};
#pragma unroll
        for (int split = 0; split < kMostSplits; ++split) {
            const float weight = __builtin_amdgcn_exp2f((lse[split] - largest) * float(M_LOG2E));
            const auto values = ck::bit_cast<ck::thread_buffer<T, kChannels>>(parts[split]);
            total += weight;
#pragma unroll
            for (int i = 0; i < kChannels; ++i) {
                sums[i] += weight * ck::type_convert<float>(values[i]);
            }
        }

        const float factor = total == 0 ? 0 : __builtin_amdgcn_rcpf(total);
        Words<kChannels / 2> words;
#pragma unroll
        for (int word = 0; word < kChannels / 2; ++word) {
            words[word] = round_pair<T>(sums[2 * word] * factor, sums[2 * word + 1] * factor);
        }
        const int token = request.first_query + work.first_query() + query;
        store_words<kChannels / 2>(TokenRows<T>(args.results.out, 0, work.head, channel)[token],
                                   words);
        if (channel == 0) {
            args.results.lse[row_of(token)] = largest + __builtin_amdgcn_logf(total) * float(M_LN2);
        }
    }
};

} // namespace sparge::attention
