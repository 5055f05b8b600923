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

// A query's shift and delta. On gfx950 delta is negated, since the sums of dP start from it.
using Terms = ck::fp32x2_t;
using TermSlabs = Blocks<float, kSlab, 2>;

// Some of a lane's cells of a slab.
struct Cells {
    int begin = 0, end = 0;

    // Those that `step` is the first to need, if their second half has `grace` steps more.
    static constexpr Cells due(int step, int deadline, int grace) {
        return {step == deadline ? 0 : kPerLane / 2,
                step == deadline + grace ? kPerLane : kPerLane / 2};
    }

    constexpr bool any() const { return begin < end; }
};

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

    // K, V and their gradients then take 192 of a wave's 256 registers.
    static constexpr bool kCrowded = kByKey && HeadDim == 128;

    // So the scores become rounded weights before dP is begun, while the SIMD's other wave
    // multiplies. On gfx950 no slab passes through registers, so the plain `keys` can do without.
    static constexpr bool kLean = kCrowded && (!kGfx950 || kFused || Capped);

    // The cap's slopes take eight more, so the loaders work out their offsets anew for each slab.
    static constexpr bool kLeanest = kLean && Capped;

    // Every product takes so many steps, of PanelGemm's. These are their first ones.
    static constexpr int kProductSteps = HeadDim / 8;
    static constexpr int kScores = 0;
    static constexpr int kDWeights = kScores + kProductSteps;
    static constexpr int kDY = kDWeights + kProductSteps;
    static constexpr int kDX = kDY + (kByKey ? kProductSteps : 0);
    static constexpr int kSteps = kDX + kProductSteps;

    static constexpr int kWeightsBy = kLean ? kDWeights : kDY; // the step before which P is done

    // A fragment lasts for two steps, and meets half of a lane's cells. On gfx950 the last two
    // products take the first half with all channels, so the second is due so many steps later.
    static constexpr int kGrace = kGfx950 ? kProductSteps / 2 : 0;
    static constexpr int kWeightsGrace = kByKey && !kLean ? kGrace : 0;

    // A step's panel of channels, and its number in the product of two panels.
    static constexpr int panel_of(int step) {
        return kGrace && step >= kDY ? step / 2 % kChannelPanels : step % kProductSteps / 4;
    }
    static constexpr int turn_of(int step) {
        return kGrace && step >= kDY ? step % kProductSteps / kGrace * 2 + step % 2 : step % 4;
    }
};

// Where a slab is loaded whole, team 0 of the waves moves x, and team 1 y.
template <class C>
struct Team : C {
    static constexpr int kWaves = C::kWaves / 2;
    static constexpr bool kSavesRegisters = kGfx950 && C::kCrowded;

    static CK_TILE_DEVICE uint32_t own() { return ck::get_warp_id() >= kWaves; }
    static CK_TILE_DEVICE uint32_t member() { return fresh_thread() % (kWaves * kWaveSize); }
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
