// The scores of the fidelity rule, which are what fill would miss: the mass that the probing
// queries give to a block's keys, less the mass that they give to its pooled groups.
#pragma once

#include "kernels/predict/map_row.hpp"
#include "pipelines/panel_gemm.hpp"

namespace sparge::prediction {

// One MFMA scores 16 groups. A lane gets four adjacent ones, for probing query lane % 4.
template <typename T, index_t kHeadDim>
class MissedMass {
    static constexpr index_t kSide = 16, kLaneGroups = 4, kVector = 8;
    static constexpr index_t kStepChannels = kVector * kWaveSize / kSide;
    static constexpr index_t kSteps = kHeadDim / kStepChannels;
    using Mfma = decltype(attention::mfma_for<T, kSide>());
    using Token = attention::Words<4>[kSteps]; // a lane's channels of one

public:
    // `query` is this lane's probing query, and `keys` and `biases` are those of the KV head.
    CK_TILE_DEVICE MissedMass(const T* query, const T* keys, const float* biases, const MapRow& row,
                              float scale)
        : keys_(keys), biases_(biases), row_(row), log2_scale_(scale * log2e_v<float>) {
        load(query_, query);
#pragma unroll
        for (auto& words : query_) {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                words[i] = finite_pair_or_zero<T>(words[i]);
            }
        }
    }

    // Turns each block's log mass into the mass that fill would miss there, and gives that of all
    // pooled groups as `pooled_mass`. `lse` is the query's. A flat row gives false.
    CK_TILE_DEVICE bool rescore(float* scores, float lse, float& pooled_mass) const {
        index_t visible = 0;
        float sum = 0.0f, squares = 0.0f;
        row_.visible_range().for_each([&](index_t block) {
            const bool seen = row_.kind(block) != kDropped;
            const float mass = seen ? mass_of(scores[block]) : 0.0f;
            visible += count_votes(ballot(seen));
            sum += mass;
            squares += mass * mass;
        });
        sum = wave_reduce(sum, Sum{});
        if (sum * sum >= kFlat * visible * wave_reduce(squares, Sum{})) {
            return false;
        }
        publish_to_wave();

        pooled_mass = 0.0f;
        const index_t groups = count_groups(row_.keys.seq_k), blocks = row_.keys.blocks();
        const bool pairs = row_.keys.block_n == 2 * kGroupKeys; // a lane has two blocks, not one
        for (index_t start = 0; start < groups; start += kSide) {
            const index_t first = start + lane() / kSide * kLaneGroups;
            const index_t second = pairs && lane() % 2;
            const index_t block = row_.keys.block_of(first * kGroupKeys) + second;
            const bool writes = lane() % kSide < 1 + pairs && block < blocks;
            const float score = writes ? scores[block] : 0.0f;
            float halves[2];
            pooled_masses(halves, start, first, groups, lse);
            const float pooled = pairs ? halves[second] : halves[0] + halves[1];
            if (writes) {
                scores[block] = mass_of(score) - pooled;
                pooled_mass += pooled;
            }
        }
        pooled_mass = wave_reduce(pooled_mass, Sum{});
        publish_to_wave();
        return true;
    }

private:
    CK_TILE_DEVICE static float mass_of(float score) {
        return __builtin_amdgcn_exp2f(score * log2e_v<float>);
    }

    CK_TILE_DEVICE static void load(Token& token, const T* channels) {
#pragma unroll
        for (index_t step = 0; step < kSteps; ++step) {
            const T* own = channels + step * kStepChannels + lane() / kSide * kVector;
            __builtin_memcpy(&token[step], __builtin_assume_aligned(own, 4), sizeof(token[step]));
        }
    }

    // Of groups first .. first + 1 and first + 2 .. first + 3, summed over the probing queries.
    CK_TILE_DEVICE void pooled_masses(float (&halves)[2], index_t start, index_t first,
                                      index_t groups, float lse) const {
        Token key;
        load(key, keys_ + int64_t{min(start + lane() % kSide, groups - 1)} * kHeadDim);
        float biases[kLaneGroups];
#pragma unroll
        for (index_t i = 0; i < kLaneGroups; ++i) {
            const float bias = biases_[min(first + i, groups - 1)];
            biases[i] = first + i < groups ? bias - lse * log2e_v<float> : -kInfinity;
        }
        typename Mfma::CVecType sums{};
#pragma unroll
        for (index_t i = 0; i < 2 * kSteps; ++i) {
            const auto operand = [&](const Token& token) {
                const attention::Words<2> words{token[i / 2][i % 2 * 2],
                                                token[i / 2][i % 2 * 2 + 1]};
                return bit_cast<typename Mfma::AVecType>(words);
            };
            Mfma{}(sums, operand(key), operand(query_));
        }
#pragma unroll
        for (index_t half = 0; half < 2; ++half) {
            float mass = 0.0f;
#pragma unroll
            for (index_t i = 2 * half; i < 2 * half + 2; ++i) {
                mass += __builtin_amdgcn_exp2f(fmaf(sums[i], log2_scale_, biases[i]));
            }
            mass += from_lane<Dpp::xor_1>(mass);
            halves[half] = mass + from_lane<Dpp::xor_2>(mass);
        }
    }

    Token query_;
    const T* keys_;
    const float* biases_;
    const MapRow& row_;
    float log2_scale_;
};

} // namespace sparge::prediction
