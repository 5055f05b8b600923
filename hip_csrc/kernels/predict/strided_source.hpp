// Where a prediction kernel finds K and V. This source is for [B, H, S, D] views, and
// request_source.hpp has that of a request in a ragged batch.
#pragma once

#include "kernels/predict/wave.hpp"

namespace sparge::prediction {

// The tokens of one head, from a first one on.
template <typename T>
struct StridedTokens {
    const T* data;
    index_t stride;

    CK_TILE_DEVICE StridedTokens(const AttentionOperand& tensor, int64_t batch, int64_t head,
                                 int64_t first)
        : data(token_of<T>(tensor, batch, head, first)), stride(tensor.token_stride) {}

    // Only `rows` tokens exist from `start` on. The tile's other rows may hold anything.
    template <typename Slice>
    CK_TILE_DEVICE auto read(index_t start, index_t rows) const {
        return load_tile(Slice::window(data + start * stride, rows, stride));
    }
};

struct StridedSource {
    static constexpr index_t first_real = 0; // earlier keys are padding, and are never read

    template <typename T>
    CK_TILE_DEVICE StridedTokens<T> tokens(const AttentionOperand& tensor, int64_t batch,
                                           int64_t head, int64_t first) const {
        return {tensor, batch, head, first};
    }
};

} // namespace sparge::prediction
