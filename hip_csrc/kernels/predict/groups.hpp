// One key and one value that stand in for a group: its means under the mean query's softmax.
// With the entropy of that softmax added to its score, the stand-in is exact for that query.
#pragma once

#include "kernels/predict/pooling.hpp"

namespace sparge::prediction {

template <typename T, index_t kHeadDim>
class GroupsKernel : public WaveKernel<GroupsArgs> {
    static constexpr index_t kValueDim = value_dim(kHeadDim);
    template <index_t kChannels>
    using Group = WaveTile<kChannels, kGroupKeys * channel_lanes(kChannels) / kWaveSize>;
    using Slice = Group<kHeadDim>;
    using ValueSlice = Group<kValueDim>;
    using Keys = typename Slice::template Tile<float>;
    using PerRow = typename Slice::PerRow;
    using PerChannel = typename Slice::PerChannel;

public:
    static constexpr index_t kMinWavesPerSimd = kHeadDim > 128 ? 2 : 3; // room enough not to spill

    template <typename Source = StridedSource>
    CK_TILE_DEVICE static void run(const Args& args, uint32_t item = blockIdx.x,
                                   const Source& source = {}) {
        const uint32_t groups = count_groups(args.keys.seq_k);
        const uint32_t sequence = item / groups;
        const uint32_t batch = sequence / args.heads_k;
        const uint32_t first_key = item % groups * kGroupKeys;
        const uint32_t real = RealKeys(args.key_bits, batch, args.keys, source.first_real)
                                  .of_block(args.keys.block_of(first_key))
                                  .from(first_key & (args.keys.block_n - 1));
        const auto load = [&]<typename Tile>(const AttentionOperand& tensor, Tile) {
            const auto tokens =
                source.template tokens<T>(tensor, batch, sequence % args.heads_k, first_key);
            return TokenBlock<Tile, decltype(tokens)>(tokens, args.keys.seq_k - first_key,
                                                      {~real, 0})
                .load(0);
        };
        const int64_t head_offset = int64_t{sequence} * kHeadDim;
        const auto no_value = filled<typename ValueSlice::PerChannel>(0.0f);
        const auto no_key = filled<PerChannel>(0.0f);
        if (first_key / kGroupKeys < source.first_real / kGroupKeys) {
            return store(args, item, no_key, no_value, -kInfinity); // a window may leave very many
        }

        const auto keys = load(args.k, Slice{});
        const auto mean_query =
            Slice::load_channels(args.mean_query + head_offset, args.mean_query ? kHeadDim : 0);
        PerRow weights = Slice::dot_rows(keys, mean_query);
        float bias = softmax(weights, real);
        PerChannel key = weighted_sum<Slice>(keys, weights);
        if (args.query_deviation) {
            const auto deviation = Slice::load_channels(args.query_deviation + head_offset);
            const float spread = spread_of(keys, weights, key, deviation);
            bias += args.adds_spread ? spread * log2e_v<float> : 0.0f;
            if (args.spreads && lane() == 0) {
                args.spreads[item] = spread;
            }
        }
        auto value = weighted_sum<ValueSlice>(load(args.v, ValueSlice{}), weights);
        // Only the rows that fill a group in may notice that it is not finite, so its bias alone
        // says so. Far from the centre, such a group or an empty one would coarsen int8's scale.
        const bool usable = real != 0 && is_finite(bias) && all_finite(key) && all_finite(value);
        if (!usable) {
            value = no_value;
            key = args.centre ? Slice::load_channels(args.centre + head_offset) : no_key;
        }
        store(args, item, key, value, usable || real == 0 ? bias : kNan);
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

    template <typename Tile, typename Values>
    CK_TILE_DEVICE static auto weighted_sum(const Values& values, const PerRow& weights) {
        auto sum = filled<typename Tile::PerChannel>(0.0f);
        Tile::sweep([&](auto element, auto row, auto channel) {
            sum(channel) += weights[row] * values[element];
        });
        block_tile_reduce_xor_sync(sum, Sum{});
        return sum;
    }

    // From the keys' variance in score, for queries other than the mean one.
    CK_TILE_DEVICE static float spread_of(const Keys& keys, const PerRow& weights,
                                          const PerChannel& mean,
                                          const PerChannel& query_deviation) {
        float variance = 0.0f;
        Slice::sweep([&](auto element, auto row, auto channel) {
            const float apart = (keys[element] - mean[channel]) * query_deviation[channel];
            variance += weights[row] * apart * apart;
        });
        return fminf(kSpreadShare * wave_reduce(variance, Sum{}), kMostSpread);
    }

    CK_TILE_DEVICE static void store(const Args& args, uint32_t group, const PerChannel& key,
                                     const typename ValueSlice::PerChannel& value, float bias) {
        if (lane() == 0) {
            args.biases[group] = bias;
        }
        store_token<Slice>(args.pooled_k, group, key);
        store_token<ValueSlice>(args.pooled_v, group, value);
    }

    template <typename Tile>
    CK_TILE_DEVICE static void store_token(void* table, int64_t group,
                                           const typename Tile::PerChannel& values) {
        Tile::store_channels(
            static_cast<T*>(table) + group * Tile::kHeadDim,
            tile_elementwise_in([](float x) { return type_convert<T>(x); }, values));
    }
};

} // namespace sparge::prediction
