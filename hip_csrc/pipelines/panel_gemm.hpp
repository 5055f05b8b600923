// The product of two panels, in steps that each keep the matrix pipe busy for 32 cycles, or on
// gfx950 for 16.
#pragma once

#include "ck_tile/ops/gemm/warp/warp_gemm_attribute_mfma_impl.hpp"
#include "pipelines/wave_shape.hpp"

namespace sparge::attention {

template <int N>
using Words = ck::ext_vector_t<int32_t, N>;

using LdsByte = __attribute__((address_space(3))) char;

CK_TILE_DEVICE Words<4> join(Words<2> low, Words<2> high) {
    return {low[0], low[1], high[0], high[1]};
}

// The low or the high 16 bits of two words, side by side: a step of a transposition.
CK_TILE_DEVICE int32_t zip_halves(int32_t first, int32_t second, bool high) {
    return __builtin_amdgcn_perm(second, first, high ? 0x07060302 : 0x05040100);
}

// A lane's part of a panel of sums, in the pieces that an MFMA writes.
template <class T, class Shape>
struct Panel {
    static constexpr int kPiece = Shape::kSize * Shape::kSize / kWaveSize;

    ck::ext_vector_t<T, kPiece> pieces[kPerLane / kPiece];

    CK_TILE_DEVICE T operator[](int i) const { return pieces[i / kPiece][i % kPiece]; }
    CK_TILE_DEVICE void set(int i, T value) { pieces[i / kPiece][i % kPiece] = value; }

    // Replaces each element x, number i, by change(x, i).
    template <class Change>
    CK_TILE_DEVICE void update(Change change) {
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) {
            set(i, change((*this)[i], i));
        }
    }
};

// A lane's part of a panel of queries or weights.
template <class T>
struct PackedPanel {
    static constexpr int kWords = kPerLane * sizeof(T) / 4;

    int32_t words[kWords];

    CK_TILE_DEVICE Words<2> operand(int i) const { return {words[2 * i], words[2 * i + 1]}; }
};

template <class T, int Size>
constexpr auto mfma_for() {
    constexpr auto kBuiltin = ck::WGAttrCtlEnum::Default_;
    constexpr bool kFp16 = std::is_same_v<T, ck::fp16_t>;
    if constexpr (Size == 16) {
        static_assert(sizeof(T) == 2);
        return std::conditional_t<kFp16, ck::WarpGemmAttributeMfmaImplF16F16F32M16N16K16<kBuiltin>,
                                  ck::WarpGemmAttributeMfmaImplBf16Bf16F32M16N16K16<kBuiltin>>{};
    } else if constexpr (sizeof(T) == 2) {
        return std::conditional_t<kFp16, ck::WarpGemmAttributeMfmaImplF16F16F32M32N32K8<kBuiltin>,
                                  ck::WarpGemmAttributeMfmaImplBf16Bf16F32M32N32K8<kBuiltin>>{};
    } else if constexpr (std::is_same_v<T, int8_t>) {
        return ck::WarpGemmAttributeMfmaImpl_i32_32x32x16_i8<kBuiltin>{};
    } else {
        return ck::WarpGemmAttributeMfmaImpl_f32_32x32x16_fp8_fp8<kBuiltin>{};
    }
}

// gfx950's MFMAs, which take the operands of two of the above side by side, in the same time.
template <class T, int Size>
struct WideMfma {
    template <class Sums>
    CK_TILE_DEVICE void operator()(Sums& c, Words<4> a, Words<4> b) const {
        if constexpr (std::is_same_v<T, int8_t>) { // CK's class for it compiles to nothing
            static_assert(Size == 32);
            c = __builtin_amdgcn_mfma_i32_32x32x32_i8(a, b, c, 0, 0, 0);
        } else {
            using Mfma = std::conditional_t<std::is_same_v<T, ck::fp16_t>, Fp16, Bf16>;
            Mfma{}(c, ck::bit_cast<typename Mfma::AVecType>(a),
                   ck::bit_cast<typename Mfma::BVecType>(b));
        }
    }

private:
    using Fp16 = std::conditional_t<Size == 16, ck::WarpGemmAttributeMfmaImplF16F16F32M16N16K32<>,
                                    ck::WarpGemmAttributeMfmaImplF16F16F32M32N32K16<>>;
    using Bf16 = std::conditional_t<Size == 16, ck::WarpGemmAttributeMfmaImplBf16Bf16F32M16N16K32<>,
                                    ck::WarpGemmAttributeMfmaImplBf16Bf16F32M32N32K16<>>;
};

// C += A B^T, with A in registers and B read from LDS in fragments of 16 bytes a lane. A fragment
// lasts for two steps, and a step has an MFMA for each of the lane's rows. A wide MFMA does
// the work of both steps, in the first.
template <class T, class Shape>
struct PanelGemm {
    using Mfma = decltype(mfma_for<T, Shape::kSize>());
    using Sums = Panel<typename Mfma::CDataType, Shape>;

    static constexpr int kSteps = 2 * sizeof(T);
    static constexpr bool kWide = kGfx950 && !std::is_same_v<T, ck::fp8_t>;

    template <int Step, int Row>
    static CK_TILE_DEVICE void accumulate(Sums& c, const PackedPanel<T>& a, Words<4> fragment) {
        constexpr bool kWhole = Shape::kRows == 1;
        constexpr int kOperand = kWhole ? Step : 2 * Row + Step % 2;
        constexpr int kPiece = kWhole ? 0 : 2 * Row + Step / 2;
        if constexpr (!kWide) {
            const Words<2> b{fragment[Step % 2 * 2], fragment[Step % 2 * 2 + 1]};
            const Words<2> own = a.operand(kOperand);
            Mfma{}(c.pieces[kPiece], ck::bit_cast<typename Mfma::AVecType>(b),
                   ck::bit_cast<typename Mfma::BVecType>(own));
        } else if constexpr (Step % 2 == 0) {
            WideMfma<T, Shape::kSize>{}(c.pieces[kPiece], fragment,
                                        join(a.operand(kOperand), a.operand(kOperand + 1)));
        }
    }
};

} // namespace sparge::attention
