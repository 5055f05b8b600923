// The compile-time choices of an attention instance, and the sizes that follow from them.
#pragma once

#include "attention_args.hpp"
#include "pipelines/panel_gemm.hpp"

namespace sparge::attention {

enum class Traversal { vsa, jenga };
enum class PvSkip { none, warp, block };
enum class Quant { none, int8, int8_fp8 };
enum class ElementMasks { none, boxes, bitmasks };

template <class Element_, int HeadDim, int BlockM, int BlockN, int MfmaSize, Traversal Order,
          bool Masked, PvSkip Skip, Quant Quantised, bool Fill,
          ElementMasks Elements = ElementMasks::none, bool Capped = false>
struct Config {
    static constexpr int kHeadDim = HeadDim;
    static constexpr int kBlockM = BlockM;
    static constexpr int kBlockN = BlockN;
    static constexpr Traversal kTraversal = Order;
    static constexpr bool kMasked = Masked;
    static constexpr PvSkip kPvSkip = Skip;
    static constexpr bool kInt8 = Quantised != Quant::none;
    static constexpr bool kFp8 = Quantised == Quant::int8_fp8;
    static constexpr bool kFill = Fill;
    static constexpr ElementMasks kElementMasks = Elements;
    static constexpr bool kCapped = Capped;
    static constexpr bool kSavesRegisters = Capped && HeadDim > 128; // or it would spill

    static constexpr int kWaves = attention_threads(BlockM) / kWaveSize;
    static constexpr int kKeyPanels = BlockN / kPanel;
    static constexpr int kChannelPanels = HeadDim / kPanel;

    using Shape = WaveShape<MfmaSize>;
    using Element = Element_;
    using QkElement = std::conditional_t<kInt8, int8_t, Element>;
    using PvElement = std::conditional_t<kFp8, ck::fp8_t, Element>;
};

// Whether shared parts work some values out anew, to keep no register for them. Other kernels'
// configs need not say.
template <class C>
constexpr bool kRecomputes = requires { requires C::kSavesRegisters; };

// The same, with the channels of V and the output.
template <class C>
struct ValueSide : C {
    static constexpr int kHeadDim = value_dim(C::kHeadDim);
    static constexpr int kChannelPanels = kHeadDim / kPanel;
};

// A lane's part of a wave's output.
template <class C>
using OutputPanels = Panel<float, typename C::Shape>[ValueSide<C>::kChannelPanels];

// A bit for each key of a tile, set unless key padding hides the key.
struct RealKeys {
    uint64_t low = ~uint64_t{0};
    uint64_t high = ~uint64_t{0};

    int32_t any_padding = 0;

    CK_TILE_DEVICE RealKeys() {}
    CK_TILE_DEVICE RealKeys(uint64_t low_, uint64_t high_)
        : low(low_), high(high_), any_padding(__builtin_popcountll(~(low & high))) {}

    CK_TILE_DEVICE uint32_t of_panel(int panel) const {
        return (panel < 2 ? low : high) >> panel % 2 * kPanel;
    }
};

} // namespace sparge::attention
