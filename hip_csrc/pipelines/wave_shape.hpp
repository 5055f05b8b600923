// How the lanes of a wave share its 32 query rows.
#pragma once

#include "ck_tile/core.hpp"
#include "pipelines/chip.hpp"

namespace sparge::attention {

namespace ck = ck_tile;

constexpr int kWaveSize = 64;

// Q, the scores, the weights and the output are all cut into panels of 32 x 32.
constexpr int kPanel = 32;
constexpr int kPerLane = kPanel * kPanel / kWaveSize;

CK_TILE_DEVICE uint32_t lane_id() { return threadIdx.x % kWaveSize; }

// The thread's number, for code that runs seldom. The compiler cannot work out ahead of a loop what
// depends on it, and so does not set registers aside for that.
CK_TILE_DEVICE uint32_t fresh_thread() {
    uint32_t thread = threadIdx.x;
    asm volatile("" : "+v"(thread));
    return thread;
}

CK_TILE_DEVICE bool any_lane(bool vote) { return __builtin_amdgcn_ballot_w64(vote) != 0; }

// With MFMAs of Size x Size, a lane holds a run of consecutive columns in each of `kRows` rows.
// Element i of its part of a panel is in its row i / kRun, at column i % kRun of the run.
// A wave with only 16 rows has panels of 16 x 64.
template <int Size, int Rows = kPanel>
struct WaveShape {
    static constexpr int kSize = Size;
    static constexpr int kRows = Rows / Size;
    static constexpr int kRun = kPerLane / kRows;

    using PerRow = float[kRows];

    // Within the wave's 32.
    static CK_TILE_DEVICE int row(int own, uint32_t thread = threadIdx.x) {
        return own * Size + thread % Size;
    }

    static CK_TILE_DEVICE int first_column(uint32_t thread = threadIdx.x) {
        return thread % kWaveSize / Size * kRun;
    }

    // An MFMA hands out its results four at a time. Putting this key or channel in each row of
    // its other operand makes a lane's results consecutive.
    static constexpr int column_in_row(uint32_t row) {
        return row % Size / 4 % (kPanel / kRun) * kRun + row / (4 * kPanel / kRun) * 4 + row % 4;
    }

    static constexpr int row_of_column(uint32_t column) {
        return column % kRun / 4 * (4 * kPanel / kRun) + column / kRun * 4 + column % 4;
    }

    // Combines the values of the lanes that share a row.
    template <class Combine>
    static CK_TILE_DEVICE float across_row(float value, Combine combine,
                                           uint32_t thread = fresh_thread()) {
#pragma unroll
        for (int distance = Size; distance < kWaveSize; distance *= 2) {
            value = combine(value, ck::warp_shuffle(value, thread ^ distance));
        }
        return value;
    }
};

struct Larger {
    CK_TILE_DEVICE float operator()(float a, float b) const { return __builtin_fmaxf(a, b); }
};

} // namespace sparge::attention
