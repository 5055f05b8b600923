// The compile-time choices of a backward instance, and the order of its products.
#pragma once

#include "backward_args.hpp"
#include "pipelines/config.hpp"
#include "pipelines/rows.hpp"

namespace sparge::attention::backward {

// `fused` gives all three gradients in five products, and adds dQ atomically. The other two are
// deterministic: `keys` gives dK and dV in four products, and `queries` gives dQ in three.
enum class Pass { fused, keys, queries };

// The other side comes in slabs of so many tokens.
constexpr int kSlab = kPanel;

template <class Element_, int HeadDim, int Tile, Pass Gradients, bool Capped>
struct Config {
    using Element = Element_;
    using Shape = WaveShape<32>;

    static constexpr int kHeadDim = HeadDim;
    static constexpr int kTile = Tile;
    static constexpr bool kFused = Gradients == Pass::fused;
    static constexpr bool kByKey = Gradients != Pass::queries;
    static constexpr bool kCapped = Capped;
    static_assert(kFused == (Tile == kFusedTile));

    static constexpr int kWaves = Tile / kPanel;
    static constexpr int kChannelPanels = HeadDim / kPanel;

    // To the forward pass's parts a slab is a tile of keys. It may hold padding if it really is
    // one.
    static constexpr int kBlockN = kSlab;
    static constexpr int kKeyPanels = 1;
    static constexpr bool kMasked = !kByKey;

    // K, V and their gradients then take 192 of a wave's 256 registers. So the scores become
    // rounded weights before dP is begun, while the SIMD's other wave multiplies.
    static constexpr bool kLean = kByKey && HeadDim == 128;

    // The cap's slopes take eight more, so the loaders work out their offsets anew for each slab.
    static constexpr bool kLeanest = kLean && Capped;

    // Every product takes so many MFMAs, or steps. These are their first steps.
    static constexpr int kProductSteps = HeadDim / 8;
    static constexpr int kScores = 0;
    static constexpr int kDWeights = kScores + kProductSteps;
    static constexpr int kDY = kDWeights + kProductSteps;
    static constexpr int kDX = kDY + (kByKey ? kProductSteps : 0);
    static constexpr int kSteps = kDX + kProductSteps;

    static constexpr int kWeightsBy = kLean ? kDWeights : kDY; // the step before which P is done
};

// The kernel's argument, for code that runs seldom. The compiler cannot load from it ahead of a
// loop, and so does not set registers aside for that.
CK_TILE_DEVICE const BackwardArgs& fresh_args() {
    auto address = __builtin_amdgcn_kernarg_segment_ptr();
    asm volatile("" : "+s"(address));
    return *(const BackwardArgs*)address;
}

// The same in every lane, and in every kernel of a call.
CK_TILE_DEVICE bool fuses(const Choice& choice) {
    return choice.census && uint64_t{load_uniform(&choice.census->chunks)} * kChunk >=
                                uint64_t{load_uniform(&choice.census->entries)} * choice.least_keys;
}

} // namespace sparge::attention::backward
