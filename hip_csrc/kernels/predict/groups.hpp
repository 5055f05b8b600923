// One key and one value that stand in for a group: its means under the mean query's softmax.
// With the entropy of that softmax added to its score, the stand-in is exact for that query.
#pragma once

#include "kernels/predict/pooling.hpp"

namespace sparge::prediction {

template <typename T, index_t kHeadDim>
class GroupsKernel : public WaveKernel<GroupsArgs> {
    using Slice = WaveTile<kHeadDim, kGroupKeys * kHeadDim / (8 * kWaveSize)>;
    using Block = TokenBlock<T, Slice>;
    using PerRow = typename Slice::PerRow;
    using PerChannel = typename Slice::PerChannel;
    static_assert(Slice::kRows == kGroupKeys);

public:
    CK_TILE_DEVICE static void run(const Args& args) {
        const uint32_t groups = count_groups(args.keys.seq_k);
        const uint32_t sequence = blockIdx.x / groups;
        const uint32_t batch = sequence / args.heads_k;
        const uint32_t first_key = blockIdx.x % groups * kGroupKeys;
        const uint32_t real = RealKeys(args.key_bits, batch, args.keys)
                                  .of_block(args.keys.block_of(first_key))
                                  .from(first_key & (args.keys.block_n - 1));
        const auto load = [&](const AttentionOperand& tensor) {
            return Block(tensor, batch, sequence % args.heads_k, first_key,
                         args.keys.seq_k - first_key, {~real, 0})
                .load(0);
        };
        const int64_t head_offset = int64_t{sequence} * kHeadDim;
        const int64_t offset = int64_t{blockIdx.x} * kHeadDim;

        const auto keys = load(args.k);
        PerRow weights = Slice::dot_rows(keys, Slice::load_channels(args.mean_query + head_offset));
        float bias = softmax(weights, real);
        PerChannel key = weighted_sum(keys, weights);
        if (args.query_deviation) {
            const auto deviation = Slice::load_channels(args.query_deviation + head_offset);
            const float spread = spread_of(keys, weights, key, deviation);
            bias += args.adds_spread ? spread * log2e_v<float> : 0.0f;
            if (args.spreads && lane() == 0) {
                args.spreads[blockIdx.x] = spread;
            }
        }
        PerChannel value = weighted_sum(load(args.v), weights);
        // Only the rows that fill a group in may notice that it is not finite, so its bias alone
        // says so. Far from the centre, such a group or an empty one would coarsen int8's scale.
        const bool usable = real != 0 && is_finite(bias) && all_finite(key) && all_finite(value);
        if (!usable) {
            value = filled<PerChannel>(0.0f);
            key = args.centre ? Slice::load_channels(args.centre + head_offset) : value;
        }
        if (lane() == 0) {
            args.biases[blockIdx.x] = usable || real == 0 ? bias : kNan;
        }
        store(static_cast<T*>(args.pooled_k) + offset, key);
        store(static_cast<T*>(args.pooled_v) + offset, value);
    }

private:
    // Turns the real keys' scores into weights, and returns their entropy: -inf if there is none.
    CK_TILE_DEVICE static float softmax(PerRow& scores, uint32_t real) {
        const auto is_real = [&](auto row) { return real >> Slice::row_number(row) & 1; };
        float row_max = -kInfinity, sum = 0.0f, moment = 0.0f;
        sweep_tile(scores, [&](auto row) {
            row_max = is_real(row) ? fmaxf(row_max, scores[row]) : row_max;
        });
        row_max = wave_reduce(row_max, Max{});
        sweep_tile(scores, [&](auto row) {
            const float score = is_real(row) ? scores[row] - row_max : -__FLT_MAX__;
            scores(row) = __builtin_amdgcn_exp2f(score);
            sum += scores[row];
            moment += scores[row] * score;
        });
        // Each key was counted by kChannelLanes lanes.
        sum = wave_reduce(sum, Sum{}) / Slice::kChannelLanes;
        moment = wave_reduce(moment, Sum{}) / Slice::kChannelLanes;
        const float inverse = real == 0 ? 0.0f : __builtin_amdgcn_rcpf(sum);
        tile_elementwise_inout([&](float& weight) { weight *= inverse; }, scores);
        return __builtin_amdgcn_logf(sum) - moment * inverse;
    }

    CK_TILE_DEVICE static PerChannel weighted_sum(const typename Block::Values& values,
                                                  const PerRow& weights) {
        auto sum = filled<PerChannel>(0.0f);
        Slice::sweep([&](auto element, auto row, auto channel) {
            sum(channel) += weights[row] * values[element];
        });
        block_tile_reduce_xor_sync(sum, Sum{});
        return sum;
    }

    // From the keys' variance in score, for queries other than the mean one.
    CK_TILE_DEVICE static float spread_of(const typename Block::Values& keys, const PerRow& weights,
                                          const PerChannel& mean,
                                          const PerChannel& query_deviation) {
        float variance = 0.0f;
        Slice::sweep([&](auto element, auto row, auto channel) {
            const float apart = (keys[element] - mean[channel]) * query_deviation[channel];
            variance += weights[row] * apart * apart;
        });
        return fminf(kSpreadShare * wave_reduce(variance, Sum{}), kMostSpread);
    }

    CK_TILE_DEVICE static void store(T* target, const PerChannel& values) {
        Slice::store_channels(
            target, tile_elementwise_in([](float x) { return type_convert<T>(x); }, values));
    }
};

} // namespace sparge::prediction
