// Each block's need: the probing queries' mass that fill would miss there, plus the survey queries'
// mass on its pooled groups, weighted by their spreads. Like the masses, it sums over the probes.
#pragma once

#include "kernels/predict/map_row.hpp"
#include "pipelines/panel_gemm.hpp"

namespace sparge::prediction {

CK_TILE_DEVICE float mass_of(float score) { return __builtin_amdgcn_exp2f(score * log2e_v<float>); }

// Whether a row's mass is spread evenly. `scores` are its logs.
CK_TILE_DEVICE bool is_flat(const float* scores, const MapRow& row) {
    index_t visible = 0;
    float sum = 0.0f, squares = 0.0f;
    row.visible_range().for_each([&](index_t block) {
        const bool seen = row.kind(block) != kDropped;
        const float mass = seen ? mass_of(scores[block]) : 0.0f;
        visible += count_votes(ballot(seen));
        sum += mass;
        squares += mass * mass;
    });
    sum = wave_reduce(sum, Sum{});
    return sum * sum >= kFlat * visible * wave_reduce(squares, Sum{});
}

// One MFMA scores 32 groups for the 32 survey queries, of which every eighth is a probing one.
template <typename T, index_t kHeadDim>
class Need {
    static constexpr index_t kSide = kSurveyRows, kVector = 8;
    static constexpr index_t kStepChannels = kVector * kWaveSize / kSide;
    static constexpr index_t kSteps = kHeadDim / kStepChannels;
    static constexpr index_t kResults = kSide * kSide / kWaveSize; // of a lane
    using Mfma = decltype(attention::mfma_for<T, kSide>());
    using Token = attention::Words<4>[kSteps]; // a lane's channels of one

public:
    // `query` is survey query lane % kSurveyRows, and the tables are those of the KV head.
    CK_TILE_DEVICE Need(const T* query, const T* keys, const float* biases, const float* spreads,
                        const MapRow& row, float scale)
        : keys_(keys), biases_(biases), spreads_(spreads), row_(row),
          log2_scale_(scale * log2e_v<float>), groups_(count_groups(row.keys.seq_k)) {
        load(query_, query);
#pragma unroll
        for (auto& words : query_) {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                words[i] = finite_pair_or_zero<T>(words[i]);
            }
        }
    }

    // Turns each block's log mass into its need, and returns the probes' mass of all pooled groups.
    // Lane i has the `lse` of probing query i.
    CK_TILE_DEVICE float rescore(float* scores, float lse) const {
        publish_to_wave();
        constexpr index_t kApart = kSurveyRows / kProbeRows;
        const auto [row_max, row_sum] = totals();
        const float true_lse = warp_shuffle(lse, lane() % kSide / kApart) * log2e_v<float>;
        // Rounding can put a huge pooled score far above the true ones, and exp2 must not overflow.
        const float filled =
            lane() % kApart == kApart / 2 ? exp2(fminf(row_max - true_lse, 32.0f)) : 0.0f;
        float maxima[kResults], weights[kResults], fills[kResults];
        by_result(maxima, row_max);
        by_result(weights, kSurveyWeight / kApart / fmaxf(row_sum, 1.0f));
        by_result(fills, filled);

        const index_t each = row_.keys.block_n / kGroupKeys;
        for (index_t start = 0; start < groups_; start += kSide) {
            const index_t block = row_.keys.block_of((start + lane()) * kGroupKeys);
            const bool writes =
                lane() < kSide && !(lane() & (each - 1)) && block < row_.keys.blocks();
            const float score = writes ? scores[block] : 0.0f;
            Token key;
            const float bias = load_group(key, start);
            const float spread = spreads_[min(start + lane() % kSide, groups_ - 1)];
            const auto products = multiply(query_, key);
            float surveyed = 0.0f, probed = 0.0f;
#pragma unroll
            for (index_t i = 0; i < kResults; ++i) {
                const float share =
                    exp2(fminf(fmaf(products[i], log2_scale_, bias) - maxima[i], 0.0f));
                surveyed += weights[i] * share;
                probed += i % 4 == 0 ? fills[i] * share : 0.0f; // no other result is a probe's
            }
            float sum = spread * surveyed - probed;
            sum += other_half(sum);
            sum += from_lane<Dpp::xor_1>(sum);
            const float others = from_lane<Dpp::xor_2>(sum);
            if (writes) {
                scores[block] = mass_of(score) + (each == 2 ? sum : sum + others);
            }
        }
        publish_to_wave();
        return wave_reduce(lane() < kSide ? filled * row_sum : 0.0f, Sum{});
    }

private:
    struct Totals {
        float row_max, row_sum;
    };

    CK_TILE_DEVICE static float exp2(float x) { return __builtin_amdgcn_exp2f(x); }

    CK_TILE_DEVICE static float other_half(float x) { return warp_shuffle(x, lane() ^ kSide); }

    // Each lane has the `value` of a row of an MFMA. It gets that of the row of each of its
    // results.
    CK_TILE_DEVICE static void by_result(float (&values)[kResults], float value) {
#pragma unroll
        for (index_t i = 0; i < kResults; ++i) {
            values[i] = warp_shuffle(value, i / 4 * 8 + lane() / kSide * 4 + i % 4);
        }
    }

    CK_TILE_DEVICE static void load(Token& token, const T* channels) {
#pragma unroll
        for (index_t step = 0; step < kSteps; ++step) {
            const T* own = channels + step * kStepChannels + lane() / kSide * kVector;
            __builtin_memcpy(&token[step], __builtin_assume_aligned(own, 4), sizeof(token[step]));
        }
    }

    // Returns its bias.
    CK_TILE_DEVICE float load_group(Token& key, index_t start) const {
        const index_t group = start + lane() % kSide, loaded = min(group, groups_ - 1);
        load(key, keys_ + int64_t{loaded} * kHeadDim);
        const float bias = biases_[loaded];
        return group < groups_ ? bias : -kInfinity;
    }

    // A lane's results are those of its own token of `columns`.
    CK_TILE_DEVICE static auto multiply(const Token& rows, const Token& columns) {
        typename Mfma::CVecType sums{};
#pragma unroll
        for (index_t i = 0; i < 2 * kSteps; ++i) {
            const auto operand = [&](const Token& token) {
                const attention::Words<2> words{token[i / 2][i % 2 * 2],
                                                token[i / 2][i % 2 * 2 + 1]};
                return bit_cast<typename Mfma::AVecType>(words);
            };
            Mfma{}(sums, operand(rows), operand(columns));
        }
        return sums;
    }

    // The online softmax of this lane's query over all groups.
    CK_TILE_DEVICE Totals totals() const {
        float row_max = -__FLT_MAX__, row_sum = 0.0f;
        for (index_t start = 0; start < groups_; start += kSide) {
            Token key;
            float scores[kResults], new_max = row_max;
            by_result(scores, load_group(key, start));
            const auto products = multiply(key, query_);
#pragma unroll
            for (index_t i = 0; i < kResults; ++i) {
                scores[i] = fmaf(products[i], log2_scale_, scores[i]);
                new_max = fmaxf(new_max, scores[i]);
            }
            row_sum *= exp2(row_max - new_max);
            row_max = new_max;
#pragma unroll
            for (const float score : scores) {
                row_sum += exp2(score - row_max);
            }
        }
        const float both = fmaxf(row_max, other_half(row_max));
        row_sum *= exp2(row_max - both);
        return {both, row_sum + other_half(row_sum)};
    }

    Token query_;
    const T* keys_;
    const float* biases_;
    const float* spreads_;
    const MapRow& row_;
    float log2_scale_;
    index_t groups_;
};

} // namespace sparge::prediction
