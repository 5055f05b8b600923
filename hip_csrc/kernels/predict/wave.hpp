// The prediction kernels give each block of tokens, or row of the map, to a single wave. So they
// need no LDS and no barrier, and every sum is taken in a fixed order.
#pragma once

#include <hip/hip_runtime.h>

#include "ck_tile/core.hpp"
#include "ck_tile/ops/reduce/block/block_reduce.hpp"
#include "prediction_args.hpp"

namespace sparge::prediction {

using namespace ck_tile;

template <typename Args_>
struct WaveKernel {
    using Args = Args_;
    static constexpr index_t kThreads = kWaveSize;
    static constexpr index_t kMinWavesPerSimd = 3;
};

constexpr float kInfinity = __builtin_inff();
constexpr float kNan = __builtin_nanf("");

CK_TILE_DEVICE bool is_finite(float x) { return __builtin_isfinite(x); }

CK_TILE_DEVICE float finite_or_zero(float x) { return is_finite(x) ? x : 0.0f; }

constexpr uint32_t kPairSigns = 0x8000'8000; // of the two 16-bit elements in a word

// An exponent of all ones carries into the sign.
template <typename T>
CK_TILE_DEVICE uint32_t signs_if_not_finite(uint32_t pair) {
    constexpr uint32_t kExponents = std::is_same_v<T, fp16_t> ? 0x7c00'7c00 : 0x7f80'7f80;
    return (pair & kExponents) + (kPairSigns - kExponents);
}

template <typename T>
CK_TILE_DEVICE uint32_t finite_pair_or_zero(uint32_t pair) {
    return pair & ~(((signs_if_not_finite<T>(pair) & kPairSigns) >> 15) * 0xffff);
}

// Not lambdas: in HIP, clang 20 gives lambdas of one signature the same symbol if they are declared
// in different openings of a namespace, and silently runs the first for all of them.
struct Sum {
    CK_TILE_DEVICE float operator()(float a, float b) const { return a + b; }
};
struct Max {
    CK_TILE_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};
struct AbsMax {
    CK_TILE_DEVICE float operator()(float amax, float b) const { return fmaxf(amax, fabsf(b)); }
};

CK_TILE_DEVICE index_t lane() { return threadIdx.x; }

CK_TILE_DEVICE uint64_t ballot(bool vote) { return __builtin_amdgcn_ballot_w64(vote); }

CK_TILE_DEVICE index_t count_votes(uint64_t votes) { return __builtin_popcountll(votes); }

// How many of the lanes below this one voted: an exclusive prefix sum.
CK_TILE_DEVICE index_t votes_before(uint64_t votes) {
    return __builtin_amdgcn_mbcnt_hi(votes >> 32, __builtin_amdgcn_mbcnt_lo(votes, 0));
}

// Which lane a DPP instruction reads.
enum class Dpp {
    xor_1 = 0xb1,        // quad_perm:[1,0,3,2]
    xor_2 = 0x4e,        // quad_perm:[2,3,0,1]
    xor_7 = 0x141,       // row_half_mirror
    xor_8 = 0x128,       // row_ror:8
    previous_16 = 0x142, // row_bcast:15, the last of the 16 lanes before
    previous_32 = 0x143, // row_bcast:31
};

template <Dpp kSource>
CK_TILE_DEVICE float from_lane(float value) {
    return bit_cast<float>(
        __builtin_amdgcn_mov_dpp(bit_cast<int32_t>(value), int32_t(kSource), 0xf, 0xf, true));
}

// Gives each run of 8 or 16 lanes the combination of its values, without a trip through LDS.
template <index_t kLanes, typename Combine>
CK_TILE_DEVICE float run_reduce(float value, Combine combine) {
    static_assert(kLanes == 8 || kLanes == 16);
    value = combine(value, from_lane<Dpp::xor_1>(value));
    value = combine(value, from_lane<Dpp::xor_2>(value));
    value = combine(value, from_lane<Dpp::xor_7>(value));
    return kLanes == 16 ? combine(value, from_lane<Dpp::xor_8>(value)) : value;
}

// Combines one value from each lane. The result is in a scalar register, so branches on it are too.
template <typename Combine>
CK_TILE_DEVICE float wave_reduce(float value, Combine combine) {
    value = run_reduce<16>(value, combine);
    value = combine(value, from_lane<Dpp::previous_16>(value));
    value = combine(value, from_lane<Dpp::previous_32>(value));
    return bit_cast<float>(__builtin_amdgcn_readlane(bit_cast<int32_t>(value), kWaveSize - 1));
}

// Over the whole wave.
template <typename Tensor>
CK_TILE_DEVICE bool all_finite(const Tensor& tensor) {
    float zero = 0.0f;
    tile_elementwise_inout([&](float element) { zero = fmaf(element, 0.0f, zero); }, tensor);
    return ballot(zero != 0.0f) == 0;
}

// Orders the wave's accesses to global memory, so that a lane can take over another lane's data.
CK_TILE_DEVICE void publish_to_wave() { __syncthreads(); }

template <typename T>
CK_TILE_DEVICE const T* token_of(const AttentionOperand& tensor, int64_t batch, int64_t head,
                                 int64_t token) {
    return static_cast<const T*>(tensor.data) + batch * tensor.batch_stride +
           head * tensor.head_stride + token * tensor.token_stride;
}

template <typename Tensor>
CK_TILE_DEVICE Tensor filled(float value) {
    Tensor tensor;
    tile_elementwise_inout([&](float& element) { element = value; }, tensor);
    return tensor;
}

// The lanes that share a token.
constexpr index_t channel_lanes(index_t head_dim) { return head_dim < 128 ? 8 : 16; }

// A tile of tokens. A lane holds 8 or 12 adjacent channels of kLaneRows adjacent rows, so that the
// wave reads whole rows.
template <index_t kHeadDim_, index_t kLaneRows_ = 4>
struct WaveTile {
    static constexpr index_t kHeadDim = kHeadDim_;
    static constexpr index_t kLaneRows = kLaneRows_;
    static constexpr index_t kChannelLanes = channel_lanes(kHeadDim);
    static constexpr index_t kVector = kHeadDim / kChannelLanes;
    static constexpr index_t kRowLanes = kWaveSize / kChannelLanes;
    static constexpr index_t kRows = kRowLanes * kLaneRows;

    using Encoding = tile_distribution_encoding<
        sequence<>, tuple<sequence<kRowLanes, kLaneRows>, sequence<kChannelLanes, kVector>>,
        tuple<sequence<1, 2>>, tuple<sequence<0, 0>>, sequence<1, 2>, sequence<1, 1>>;

    template <index_t kDim>
    CK_TILE_DEVICE static constexpr auto reduced_over() {
        return make_static_tile_distribution(
            ck_tile::detail::make_reduce_tile_distribution_encoding(Encoding{}, sequence<kDim>{}));
    }

    template <typename T>
    using Tile = static_distributed_tensor<T, decltype(make_static_tile_distribution(Encoding{}))>;
    using PerChannel = static_distributed_tensor<float, decltype(reduced_over<0>())>;
    using PerRow = static_distributed_tensor<float, decltype(reduced_over<1>())>;

    // Calls visit(element, row, channel) with the indices of a Tile, a PerRow and a PerChannel.
    template <typename Visit>
    CK_TILE_DEVICE static void sweep(Visit visit) {
        constexpr auto spans = Tile<float>::get_distributed_spans();
        sweep_tile_span(spans[number<0>{}], [&](auto row) {
            sweep_tile_span(spans[number<1>{}], [&](auto channel) {
                visit(make_tuple(row, channel), make_tuple(row), make_tuple(channel));
            });
        });
    }

    // Which of the tile's rows a PerRow index stands for in this lane.
    template <typename RowIndex>
    CK_TILE_DEVICE static index_t row_number(RowIndex row) {
        return get_x_indices_from_distributed_indices(reduced_over<1>(), row)[number<0>{}];
    }

    // Combines what the lanes hold of each row.
    template <typename Combine>
    CK_TILE_DEVICE static void reduce_rows(PerRow& values, Combine combine) {
        tile_elementwise_inout([&](float& x) { x = run_reduce<kChannelLanes>(x, combine); },
                               values);
    }

    template <typename Values>
    CK_TILE_DEVICE static PerRow dot_rows(const Values& values, const PerChannel& vector) {
        auto products = filled<PerRow>(0.0f);
        sweep([&](auto element, auto row, auto channel) {
            // Explicitly fused, so that equal rows tie whichever register they land in.
            products(row) = fmaf(values[element], vector[channel], products[row]);
        });
        reduce_rows(products, Sum{});
        return products;
    }

    // The window's buffer ends with row `rows`, so no access can go beyond that.
    template <typename T>
    CK_TILE_DEVICE static auto window(T* first_row, index_t rows, index_t stride = kHeadDim) {
        const auto view = uniform_view<kAccess<T>>(
            first_row, make_tuple(min(rows, kRows), number<kHeadDim>{}), make_tuple(stride, 1));
        return make_tile_window(view, make_tuple(number<kRows>{}, number<kHeadDim>{}), {0, 0},
                                make_static_tile_distribution(Encoding{}));
    }

    // Those from `count` on are not read, and are 0.
    CK_TILE_DEVICE static PerChannel load_channels(const float* source, index_t count = kHeadDim) {
        return load_tile(vector_window<kHeadDim, 0>(source, count));
    }

    template <typename T, typename Channels>
    CK_TILE_DEVICE static void store_channels(T* target, const Channels& values) {
        auto window = vector_window<kHeadDim, 0>(target, kHeadDim);
        if (lane() < kChannelLanes) { // the other lanes hold copies
            store_tile(window, values);
        }
    }

    // Writes the first `rows` values only.
    CK_TILE_DEVICE static void store_rows(float* target, index_t rows, const PerRow& values) {
        auto window = vector_window<kRows, 1>(target, min(rows, kRows));
        if (lane() % kChannelLanes == 0) {
            store_tile(window, values);
        }
    }

private:
    // Elements per memory instruction, which moves at most 16 bytes.
    template <typename T>
    static constexpr index_t kAccess = sizeof(T) == 4 || kVector % 8 ? 4 : 8;

    // A buffer descriptor must be in scalar registers. If the compiler works out a part of one in a
    // vector register, it wraps every access in a loop over the lanes.
    template <index_t kElements, typename T, typename Lengths, typename Strides>
    CK_TILE_DEVICE static auto uniform_view(T* data, Lengths lengths, Strides strides) {
        auto view = make_naive_tensor_view<address_space_enum::global>(
            amd_wave_read_first_lane(data), lengths, strides, number<kElements>{}, number<1>{});
        auto& size = view.get_buffer_view().buffer_size_;
        size = __builtin_amdgcn_readfirstlane(size);
        return view;
    }

    template <index_t kLength, index_t kReducedDim, typename T>
    CK_TILE_DEVICE static auto vector_window(T* data, index_t length) {
        constexpr index_t vector = kReducedDim == 0 ? kAccess<T> : 1;
        const auto view = uniform_view<vector>(data, make_tuple(length), make_tuple(1));
        return make_tile_window(view, make_tuple(number<kLength>{}), {0},
                                reduced_over<kReducedDim>());
    }
};

} // namespace sparge::prediction
