// CK's own dense fp16 attention at d = 128, set up as its generator does: the yardstick for
// instruction counts, and a kernel that we did not write for testing the emulator.
#pragma once

#include "ck_tile/core.hpp"
#include "ck_tile/ops/epilogue.hpp"
#include "ck_tile/ops/fmha.hpp"

namespace sparge::stock {

namespace ck = ck_tile;

// Each wave takes as many query rows as the MFMA has.
template <int BlockM, int Mfma>
struct Kernel {
    using Half = ck::fp16_t;
    using Waves = ck::sequence<BlockM / Mfma, 1, 1>;
    using WaveTile = ck::sequence<Mfma, Mfma, 16>;
    using Shape = ck::TileFmhaShape<ck::sequence<BlockM, 128, 32, 128, 32, 128>, Waves, WaveTile,
                                    Waves, WaveTile, /*row-major V*/ true>;
    using Traits = ck::TileFmhaTraits</*pad Sq*/ true, /*pad Sk*/ false, /*pad D*/ true,
                                      /*pad Dv*/ true, /*soft cap*/ false,
                                      ck::BlockAttentionBiasEnum::NO_BIAS, /*bias grad*/ false,
                                      /*lse*/ false, /*dropout*/ false, /*fp8*/ false>;
    using Problem = ck::BlockFmhaPipelineProblem<
        /*Q, K, V*/ Half, Half, Half, /*scores, softmax*/ float, float, /*bias, dropout*/ Half,
        uint8_t, /*lse*/ float, /*P*/ Half, /*accumulator, output*/ float, Half, Shape,
        /*packed batches*/ false, ck::ComposedAttention<0, /*exp2*/ true>,
        ck::SimplifiedGenericAttentionMask<false>, /*transposing loads*/ false, Traits>;
    using Forward = ck::FmhaFwdKernel<
        ck::BlockFmhaPipelineQRKSVSAsync<Problem>,
        ck::Default2DEpilogue<ck::Default2DEpilogueProblem<float, Half, true, true>>>;

    using Args = typename Forward::Kargs;
    static_assert(sizeof(Args) == 128, "sparge_rocm/cli/_stock_dense.py packs this struct");

    static constexpr int kThreads = Forward::kBlockSize;
    static constexpr int kMinWavesPerSimd = Forward::kBlockPerCu;

    static CK_TILE_DEVICE void run(const Args& args) { Forward{}(args); }
};

} // namespace sparge::stock
