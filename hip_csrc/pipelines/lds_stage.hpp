// K and V pass through LDS in stages of 2 KiB per wave, and are multiplied one panel at a time.
#pragma once

#include "ck_tile/ops/gemm/block/block_gemm_areg_bsmem_creg_v2.hpp"
#include "ck_tile/ops/gemm/block/block_gemm_areg_bsmem_creg_v2_custom_policy.hpp"
#include "ck_tile/ops/gemm/block/block_gemm_problem.hpp"
#include "pipelines/config.hpp"

namespace sparge::attention {

using LdsByte = __attribute__((address_space(3))) char;

// A line is what one direct-to-LDS load of a wave writes. The padding between lines puts the
// 16-byte reads of neighbouring lanes on different banks.
constexpr int kLineBytes = 4 * kWaveSize;
constexpr int kLinePitch = kLineBytes + 16;
constexpr int kWaveLines = 8;

// A stage is 32 rows of panels that stand side by side. Its size follows the number of waves, so
// that registers and LDS allow every shape two waves per SIMD. With two waves, rows r and r + 16
// share a line.
template <int Waves>
struct LdsStage {
    static constexpr int kLines = Waves * kWaveLines;
    static constexpr int kRowBytes = kLines * kLineBytes / kPanel;
    static constexpr int kBytes = kLines * kLinePitch;

    template <class T, int Width = kPanel>
    static CK_TILE_DEVICE auto panel_window(LdsByte* stage, int panel) {
        using ck::make_tuple, ck::number, ck::sequence;
        constexpr int kSharing = kPanel / kLines, kSize = sizeof(T);
        constexpr auto by_line = ck::make_naive_tensor_descriptor(
            make_tuple(number<kSharing>{}, number<kLines>{}, number<Width>{}),
            make_tuple(number<kRowBytes / kSize>{}, number<kLinePitch / kSize>{}, number<1>{}),
            number<16 / kSize>{}, number<1>{});
        constexpr auto by_row = ck::transform_tensor_descriptor(
            by_line,
            make_tuple(ck::make_merge_transform_v3_division_mod(
                           make_tuple(number<kSharing>{}, number<kLines>{})),
                       ck::make_pass_through_transform(number<Width>{})),
            make_tuple(sequence<0, 1>{}, sequence<2>{}), make_tuple(sequence<0>{}, sequence<1>{}));
        return ck::make_tile_window(
            ck::make_tensor_view<ck::address_space_enum::lds>((T*)stage + panel * Width, by_row),
            make_tuple(number<kPanel>{}, number<Width>{}), {0, 0});
    }
};

// Three stages are live at once: one being multiplied, one arriving and one just requested.
template <int Waves>
class StageRing {
public:
    static constexpr int kSlots = 3;

    CK_TILE_DEVICE StageRing() {
        __shared__ __attribute__((aligned(16))) char memory[kSlots][LdsStage<Waves>::kBytes];
        for (int i = 0; i < kSlots; ++i) {
            slots_[i] = (LdsByte*)memory[i];
        }
    }

    CK_TILE_DEVICE LdsByte* slot(int stage) const { return slots_[stage % kSlots]; }

    // Renumbers the stages so that `stages` becomes stage 0.
    CK_TILE_DEVICE void advance(int stages) {
        const StageRing before = *this;
        for (int i = 0; i < kSlots; ++i) {
            slots_[i] = before.slot(stages + i);
        }
    }

private:
    LdsByte* slots_[kSlots];
};

// Waits until at most `Loads` global loads and no LDS access are outstanding, then for the other
// waves. s_barrier itself orders nothing, neither in hardware nor for the compiler.
template <int Loads>
CK_TILE_DEVICE void stage_barrier() {
    __builtin_amdgcn_sched_barrier(0);
    asm volatile("" ::: "memory");
    ck::s_waitcnt_barrier<Loads, ck::waitcnt_arg::kMaxExpCnt, 0>();
    asm volatile("" ::: "memory");
}

template <class T>
constexpr auto mfma_for() {
    constexpr auto kBuiltin = ck::WGAttrCtlEnum::Default_;
    if constexpr (std::is_same_v<T, ck::fp16_t>) {
        return ck::WarpGemmAttributeMfmaImplF16F16F32M32N32K8<kBuiltin>{};
    } else if constexpr (std::is_same_v<T, ck::bf16_t>) {
        return ck::WarpGemmAttributeMfmaImplBf16Bf16F32M32N32K8<kBuiltin>{};
    } else if constexpr (std::is_same_v<T, int8_t>) {
        return ck::WarpGemmAttributeMfmaImpl_i32_32x32x16_i8<kBuiltin>{};
    } else {
        return ck::WarpGemmAttributeMfmaImpl_f32_32x32x16_fp8_fp8<kBuiltin>{};
    }
}

// C[block_m, 32] += A[block_m, 32] B[32, 32]^T, with A in registers and B a panel in LDS.
// A lane's 16 elements of A are consecutive. In C they come in runs of 4, 8 apart.
template <class T, int Waves>
struct PanelGemm {
    using Mfma = decltype(mfma_for<T>());
    using Accumulator = typename Mfma::CDataType;
    using Warp = ck::WarpGemmImpl<
        ck::WarpGemmAttributeMfmaIterateKAndTransposedCDistribution<Mfma, kPanel / Mfma::kK>>;

    struct Shape {
        static constexpr int kM = Waves * kPanel, kN = kPanel, kK = kPanel;
    };
    using Block = ck::BlockGemmARegBSmemCRegV2<
        ck::BlockGemmProblem<T, T, Accumulator, Waves * kWaveSize, Shape>,
        ck::BlockGemmARegBSmemCRegV2CustomPolicy<T, T, Accumulator, ck::sequence<Waves, 1, 1>,
                                                 Warp>>;

    using A = ck::static_distributed_tensor<T, decltype(Block::MakeABlockTileDistribution())>;
    using C = decltype(Block::MakeCBlockTile());

    static CK_TILE_DEVICE void accumulate(C& c, const A& a, LdsByte* stage, int panel) {
        Block{}(c, a, LdsStage<Waves>::template panel_window<T>(stage, panel));
    }

    // Has the compiler keep the LDS reads of the last `Panels` products a few MFMAs ahead of their
    // use. Left alone, it saves registers by waiting for each read as soon as it is issued.
    template <int Panels>
    static CK_TILE_DEVICE void read_ahead() {
        constexpr int kMfma = 0x8, kLdsRead = 0x100; // the scheduler's instruction classes
        constexpr int kReads = Panels * sizeof(T), kAhead = ck::min(kReads, 4);
        __builtin_amdgcn_sched_group_barrier(kLdsRead, kAhead, 0);
#pragma unroll
        for (int i = kAhead; i < kReads; i += 2) {
            __builtin_amdgcn_sched_group_barrier(kMfma, 4, 0);
            __builtin_amdgcn_sched_group_barrier(kLdsRead, 2, 0);
        }
        __builtin_amdgcn_sched_group_barrier(kMfma, 2 * kAhead, 0);
    }
};

// The column of C that element `i` of this lane holds.
CK_TILE_DEVICE int result_column(int i) { return i / 4 * 8 + lane_half() * 4 + i % 4; }

// Storing key `key_in_row(r)` of a panel in row r gives each lane the scores of 16 consecutive
// keys, so that they are already in place as the A operand of the product with V.
constexpr int key_in_row(uint32_t row) { return row / 4 % 2 * kPerLane + row / 8 * 4 + row % 4; }

} // namespace sparge::attention
