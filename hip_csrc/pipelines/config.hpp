// The compile-time choices of an attention instance, and the sizes that follow from them.
#pragma once

#include "attention_args.hpp"
#include "ck_tile/core.hpp"

namespace sparge::attention {

namespace ck = ck_tile;

enum class Traversal { vsa, jenga };
enum class PvSkip { none, warp, block };
enum class Quant { none, int8, int8_fp8 };

constexpr int kWaveSize = 64;
constexpr int kTileKeys = kAttentionBlockN;

// Every product is built from 32 x 32 panels, the size of an MFMA result. Lanes l and l + 32 of a
// wave share query row l, and each holds half of that row of a panel.
constexpr int kPanel = 32;
constexpr int kPerLane = kPanel / 2;
constexpr int kKeyPanels = kTileKeys / kPanel;

template <class Element_, int HeadDim, int BlockM, Traversal Order, bool Masked, PvSkip Skip,
          Quant Quantised, bool Fill>
struct Config {
    static constexpr int kHeadDim = HeadDim;
    static constexpr int kBlockM = BlockM;
    static constexpr Traversal kTraversal = Order;
    static constexpr bool kMasked = Masked;
    static constexpr PvSkip kPvSkip = Skip;
    static constexpr bool kInt8 = Quantised != Quant::none;
    static constexpr bool kFp8 = Quantised == Quant::int8_fp8;
    static constexpr bool kFill = Fill;

    static constexpr int kWaves = attention_threads(BlockM) / kWaveSize;
    static constexpr int kChannelPanels = HeadDim / kPanel;

    using Element = Element_;
    using QkElement = std::conditional_t<kInt8, int8_t, Element>;
    using PvElement = std::conditional_t<kFp8, ck::fp8_t, Element>;
};

// A bit for each key of a tile, set unless key padding hides the key.
struct RealKeys {
    uint64_t low = ~uint64_t{0};
    uint64_t high = ~uint64_t{0};

    CK_TILE_DEVICE bool all() const { return (low & high) == ~uint64_t{0}; }
    CK_TILE_DEVICE uint32_t of_panel(int panel) const {
        return (panel < 2 ? low : high) >> panel % 2 * kPanel;
    }
};

// The lane's number, for code that runs seldom. The compiler cannot work out ahead of a loop what
// depends on it, and so does not set registers aside for that.
CK_TILE_DEVICE uint32_t fresh_lane() {
    uint32_t thread = threadIdx.x;
    asm volatile("" : "+v"(thread));
    return thread % kWaveSize;
}

// Which half of its row a lane holds.
CK_TILE_DEVICE int lane_half() { return threadIdx.x % kWaveSize / kPanel; }

// The lane's query row within the Q block.
CK_TILE_DEVICE int lane_row() { return threadIdx.x / kWaveSize * kPanel + threadIdx.x % kPanel; }

} // namespace sparge::attention
