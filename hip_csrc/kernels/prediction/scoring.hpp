// SpargeAttn's mean predictor: a tile scores the product of its pooled Q and its pooled K.
#pragma once

#include "kernels/prediction/map_row.hpp"

namespace sparge::prediction {

// Writes scores[block] for the blocks of `range`, without the softmax scale. Whether K was centred
// does not matter, as that moves all scores of a row by the same amount.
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

} // namespace sparge::prediction
