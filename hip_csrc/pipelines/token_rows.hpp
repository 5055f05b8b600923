// Global memory for loaders whose lanes each name their own token, from an index or a page table.
#pragma once

#include "pipelines/rows.hpp"

namespace sparge::attention {

// The same channel of every token of one head. Unlike `Rows`, it reaches any distance and checks
// nothing: the token must exist.
template <class T>
class TokenRows {
public:
    CK_TILE_DEVICE TokenRows() {}
    CK_TILE_DEVICE TokenRows(const AttentionOperand& operand, int batch, int head, int channel = 0)
        : data_(reinterpret_cast<char*>(static_cast<T*>(operand.data) +
                                        batch * operand.batch_stride + head * operand.head_stride +
                                        channel)),
          pitch_(operand.token_stride * sizeof(T)) {}

    CK_TILE_DEVICE T* operator[](uint32_t token) const {
        return reinterpret_cast<T*>(data_ + uint64_t{token} * pitch_);
    }

private:
    char* data_;
    uint32_t pitch_;
};

// These two need only a multiple of 4 bytes for an address.
template <int N>
CK_TILE_DEVICE Words<N> load_words(const void* address) {
    using Unaligned __attribute__((aligned(4))) = Words<N>;
    return *(const __attribute__((address_space(1))) Unaligned*)address;
}

template <int N>
CK_TILE_DEVICE void store_words(void* address, Words<N> words) {
    using Unaligned __attribute__((aligned(4))) = Words<N>;
    *(__attribute__((address_space(1))) Unaligned*)address = words;
}

} // namespace sparge::attention
