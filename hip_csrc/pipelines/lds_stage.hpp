// K and V pass through LDS in stages: a few panels, whose rows are keys for K and channels for V.
#pragma once

#include "pipelines/config.hpp"
#include "pipelines/interleave.hpp"
#include "pipelines/panel_gemm.hpp"

namespace sparge::attention {

template <int N>
CK_TILE_DEVICE __attribute__((address_space(3))) Words<N>& lds_words(LdsByte* address) {
    return *(__attribute__((address_space(3))) Words<N>*)address;
}

// A strip holds the same 16 bytes of each of a panel's 32 rows, so a wave reads a fragment from
// consecutive addresses. The padding between strips puts the pieces of a row on different banks.
template <class Shape>
struct LdsStage {
    static constexpr int kPiece = 16;
    static constexpr int kStripBytes = kPanel * kPiece;

    // With 16 x 16 MFMAs, the banks serve reads from two strips together.
    static constexpr int strip(uint32_t number) {
        return number * kStripBytes + number / Shape::kRows * kPiece;
    }

    template <class T>
    static constexpr int kStrips = kPanel * sizeof(T) / kPiece; // of a panel

    // Of bytes 16 * piece and on, in a row of a panel.
    template <class T>
    static constexpr int offset(uint32_t panel, uint32_t row, uint32_t piece) {
        const bool alternates = Shape::kRows == 1 && sizeof(T) == 2; // a lane's run has two pieces
        const uint32_t number = alternates ? piece % 2 * 2 + piece / 2 : piece;
        return panel * strip(kStrips<T>) + strip(number) + row * kPiece;
    }

    // A lane's part of a fragment lies at the sum of these two.
    static CK_TILE_DEVICE int lane_offset() {
        return strip(lane_id() / Shape::kSize) + Shape::row(0) * kPiece;
    }
    static constexpr int fragment_offset(int number) {
        return Shape::kRows == 1 ? strip(2 * number)
                                 : strip(number / 2 * 4) + number % 2 * Shape::kSize * kPiece;
    }
};

// Waits until no LDS access is outstanding, then for the other waves. s_barrier itself orders
// nothing, neither in hardware nor for the compiler.
CK_TILE_DEVICE void lds_barrier() {
    keep_order();
    asm volatile("" ::: "memory");
    ck::block_sync_lds();
    asm volatile("" ::: "memory");
}

} // namespace sparge::attention
