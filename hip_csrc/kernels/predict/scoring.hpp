// The two predictors. Each writes scores[block] for the blocks of `range`. A key that is not finite
// makes its own block's score so, and changes no other.
#pragma once

#include "kernels/predict/map_row.hpp"

namespace sparge::prediction {

// SpargeAttn's: the product of pooled Q and pooled K, without the softmax scale. Whether K was
// centred does not matter, as that moves all scores of a row by the same amount.
template <typename Slice>
CK_TILE_DEVICE void score_by_means(const typename Slice::PerChannel& pooled_q,
                                   const float* pooled_k, BlockRange range, float* scores) {
    for (index_t start = range.begin; start < range.end; start += Slice::kRows) {
        const index_t blocks = range.end - start;
        const float* first = pooled_k + int64_t{start} * Slice::kHeadDim;
        const auto keys = load_tile(Slice::window(first, blocks));
        Slice::store_rows(scores + start, blocks, Slice::dot_rows(keys, pooled_q));
    }
    publish_to_wave();
}

// The log of the softmax mass that the probing queries give to a block. Returns the lse of
// probing query lane % kProbeRows.
CK_TILE_DEVICE float score_by_probe(const ProbeLse* lse, BlockRange range, float* scores) {
    constexpr float kMassFloor = 0x1p-64f; // fainter blocks tie, whatever exp does near underflow
    const auto for_each_row = [](auto visit) { static_for<0, kProbeRows, 1>{}(visit); };
    const auto for_each_tile = [&](auto visit) {
        range.for_each([&](index_t block) {
            if (range.contains(block)) {
                visit(block, ProbeLse{lse[block]});
            }
        });
    };

    float row_max[kProbeRows], row_sum[kProbeRows] = {};
    const auto weight = [&](const ProbeLse& tile, index_t row) {
        return __builtin_amdgcn_exp2f((tile.of_row[row] - row_max[row]) * log2e_v<float>);
    };
    for_each_row([&](auto row) { row_max[row] = -kInfinity; });
    for_each_tile([&](index_t, const ProbeLse& tile) {
        for_each_row([&](auto row) { row_max[row] = fmaxf(row_max[row], tile.of_row[row]); });
    });
    for_each_row([&](auto row) { row_max[row] = wave_reduce(row_max[row], Max{}); });
    for_each_tile([&](index_t, const ProbeLse& tile) {
        for_each_row([&](auto row) { row_sum[row] += fmaxf(weight(tile, row), 0.0f); }); // not NaN
    });
    for_each_row([&](auto row) { row_sum[row] = wave_reduce(row_sum[row], Sum{}); });
    for_each_tile([&](index_t block, const ProbeLse& tile) {
        float mass = 0.0f;
        bool finite = true;
        for_each_row([&](auto row) {
            finite &= !__builtin_isnan(tile.of_row[row]);
            // The sum is 0 for a query that sees no key.
            mass += row_sum[row] > 0.0f ? weight(tile, row) * __builtin_amdgcn_rcpf(row_sum[row])
                                        : 0.0f;
        });
        scores[block] =
            finite ? __builtin_amdgcn_logf(fmaxf(mass, kMassFloor)) * float(M_LN2) : kNan;
    });
    float own = 0.0f;
    for_each_row([&](auto row) {
        const float row_lse = fmaf(__builtin_amdgcn_logf(row_sum[row]), M_LN2, row_max[row]);
        own = lane() % kProbeRows == row ? row_lse : own;
    });
    return own;
}

} // namespace sparge::prediction
