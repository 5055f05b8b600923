// The compile-time choices of a gather instance, and the sizes that follow from them.
#pragma once

#include "gather_args.hpp"
#include "pipelines/wave_shape.hpp"

namespace sparge::attention {

// Every wave of a workgroup has all of its rows, and a slice of the channels: `Dim` of k, `PeDim`
// of k_pe and `ValueDim` of v. In the latent form v is k, and has exactly the instance's channels.
template <class Element_, int Rows, int Waves, int Dim, int PeDim, int ValueDim, bool Latent>
struct GatherConfig {
    using Element = Element_;
    using Shape = WaveShape<16, Rows>;

    static constexpr int kWaves = Waves;
    static constexpr int kDim = Dim;
    static constexpr int kPeDim = PeDim;
    static constexpr int kValueDim = ValueDim;
    static constexpr bool kLatent = Latent;

    // A tile is one panel of scores. An MFMA takes a strip of 16 of its keys.
    static constexpr int kKeys = kPanel * kPanel / Rows;
    static constexpr int kStrips = kKeys / Shape::kSize;

    // As the softmax reads them.
    using PvElement = Element;
    static constexpr int kKeyPanels = 1;
    static constexpr int kChannelPanels = ValueDim / kKeys;
    static constexpr bool kInt8 = false;
    static constexpr bool kFp8 = false;

    static CK_TILE_DEVICE int wave() { return Waves == 1 ? 0 : ck::get_warp_id(); }
};

// An operand of a 16 x 16 MFMA has its row in `lane % 16`, and four of its columns in each quarter
// of the wave. In the result, a quarter has four rows of the first operand.
CK_TILE_DEVICE uint32_t lane_in_quarter() { return threadIdx.x % 16; }
CK_TILE_DEVICE uint32_t quarter() { return lane_id() / 16; }

} // namespace sparge::attention
