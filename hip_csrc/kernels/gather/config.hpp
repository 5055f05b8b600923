// The compile-time choices of a gather instance, and the sizes that follow from them.
#pragma once

#include "gather_args.hpp"
#include "pipelines/config.hpp"
#include "pipelines/fp8.hpp"

namespace sparge::attention {

// The waves divide 128 rows, and share K and V through LDS, as in the block kernel.
template <class Element, int HeadDim>
struct TallConfig : Config<Element, HeadDim, /*BlockM=*/128, /*BlockN=*/64, /*MfmaSize=*/32,
                           Traversal::vsa, /*Masked=*/false, PvSkip::none, Quant::none, false> {
    static constexpr int kKeys = TallConfig::kBlockN; // of a tile
    static constexpr int kWaveRows = kPanel;
    static constexpr bool kSliced = false;
    static constexpr Fp8 kCache = Fp8::none;

    static CK_TILE_DEVICE int wave() { return ck::get_warp_id(); }

    // The keys of a lane's scores come in fours. This is the first of one, in a row of a panel.
    static CK_TILE_DEVICE int first_key(int four) {
        return TallConfig::Shape::first_column(fresh_thread()) + 4 * four;
    }
};

// An operand of a 16 x 16 MFMA has its row in `lane % 16`, and four of its columns in each quarter
// of the wave. In the result, a quarter has four rows of the first operand.
CK_TILE_DEVICE uint32_t lane_in_quarter() { return threadIdx.x % 16; }
CK_TILE_DEVICE uint32_t quarter() { return lane_id() / 16; }

// Beside a k and v in fp8, k_pe is in fp8 too, unless the form is another. `rows` also has a scale
// for each token and slice.
enum class CacheForm { none, pe16, rows };

// Every wave has all of the 16 or 32 rows, and a slice of the channels: `Dim` of k, `PeDim` of k_pe
// and `ValueDim` of v. In the latent form v is k, and has exactly the instance's channels.
template <class Element_, int Rows, int Waves, int Dim, int PeDim, int ValueDim, bool Latent,
          Fp8 Cache, CacheForm Form>
struct SlicedConfig {
    using Element = Element_;
    using Stored = std::conditional_t<Cache == Fp8::none, Element, uint8_t>; // of k and v
    using StoredPe = std::conditional_t<Form == CacheForm::none, Stored, Element>;
    using Shape = WaveShape<16, Rows>;

    static constexpr int kWaves = Waves;
    static constexpr int kWaveRows = Rows;
    static constexpr int kDim = Dim;
    static constexpr int kPeDim = PeDim;
    static constexpr int kValueDim = ValueDim;
    static constexpr bool kLatent = Latent;
    static constexpr bool kSliced = true;
    static constexpr Fp8 kCache = Cache;
    static constexpr CacheForm kForm = Form;

    // So many of a lane's pieces of a key lie side by side, which makes one load of them.
    static constexpr int kAdjacent = Latent && Cache != Fp8::none ? 2 : 1;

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
    static CK_TILE_DEVICE int first_key(int strip) { return 16 * strip + 4 * quarter(); }
};

// Its channel panels are the output's already.
template <class C>
    requires(C::kSliced)
struct ValueSide<C> : C {};

} // namespace sparge::attention
