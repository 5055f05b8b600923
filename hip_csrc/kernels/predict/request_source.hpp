// Where a prediction kernel finds the K and V of one request: packed or paged, in 16 bits or 8.
#pragma once

#include "kernels/predict/wave.hpp"
#include "pipelines/fp8.hpp"
#include "pipelines/rows.hpp"
#include "schedule_args.hpp"

namespace sparge::prediction {

using attention::Fp8;

struct RequestSource {
    const KvCache& cache;
    Fp8 format;
    int32_t number;
    VarlenRequest request;
    index_t first_real; // earlier keys are padding, and are never read

    // The tokens of one head, from a first one on, which starts a slab.
    template <typename T>
    struct Tokens {
        const RequestSource& source;
        AttentionOperand tensor;
        int64_t head;
        index_t first;

        // A lane's rows lie in one slab. In place of a key that is not real, it reads the nearest.
        template <typename Slice>
        CK_TILE_DEVICE auto read(index_t start, index_t /*rows*/) const {
            static_assert(kSlabKeys % Slice::kLaneRows == 0);
            const KvCache& cache = source.cache;
            const index_t own = first + start + lane() / Slice::kChannelLanes * Slice::kLaneRows;
            const auto key = [&](index_t row) {
                return clamp(own + row, source.first_real, source.request.seq_k - 1);
            };
            const uint32_t entry = cache.page_size.quotient(key(0));
            const uint32_t page =
                cache.table ? cache.table[source.number * cache.table_stride + entry] : 0;
            const index_t shift = source.request.first_key - entry * cache.page_size.value;
            const int64_t origin = page * tensor.batch_stride + head * tensor.head_stride +
                                   lane() % Slice::kChannelLanes * Slice::kVector;

            constexpr index_t kWords = Slice::kVector * sizeof(T) / 4; // of a lane's part of a row
            int32_t words[Slice::kLaneRows][kWords];
            const auto load = [&]<index_t N>(int32_t (&loaded)[Slice::kLaneRows][N]) {
#pragma unroll
                for (index_t row = 0; row < Slice::kLaneRows; ++row) {
                    const int64_t element = origin + uint64_t{uint32_t(key(row) + shift)} *
                                                         uint32_t(tensor.token_stride);
                    const char* bytes =
                        static_cast<const char*>(tensor.data) + element * (4 * N / Slice::kVector);
                    __builtin_memcpy(loaded[row], __builtin_assume_aligned(bytes, 4), 4 * N);
                }
            };
            if (source.format == Fp8::none) {
                load(words);
            } else {
                int32_t narrow[Slice::kLaneRows][kWords / 2];
                load(narrow);
                source.format == Fp8::fn ? widen<Fp8::fn>(words, narrow)
                                         : widen<Fp8::fnuz>(words, narrow);
            }
            typename Slice::template Tile<T> tile;
            tile.get_thread_buffer() =
                bit_cast<remove_cvref_t<decltype(tile.get_thread_buffer())>>(words);
            return tile;
        }

        template <Fp8 kFormat, index_t kRows, index_t N>
        CK_TILE_DEVICE static void widen(int32_t (&wide)[kRows][2 * N],
                                         const int32_t (&narrow)[kRows][N]) {
#pragma unroll
            for (index_t i = 0; i < kRows * N; ++i) {
                const auto four = attention::Fp8Widener<T, kFormat>::widen(narrow[i / N][i % N]);
                wide[i / N][i % N * 2] = four[0];
                wide[i / N][i % N * 2 + 1] = four[1];
            }
        }
    };

    // `tensor` is the cache's K or V.
    template <typename T>
    CK_TILE_DEVICE Tokens<T> tokens(const AttentionOperand& tensor, int64_t /*batch*/, int64_t head,
                                    int64_t first) const {
        return {*this, tensor, head, index_t(first)};
    }

    // What the keys that are read must be multiplied by.
    CK_TILE_DEVICE float key_scale(int64_t head) const {
        using attention::Fp8Widener;
        if (format == Fp8::none) {
            return 1.0f;
        }
        return attention::load_uniform(cache.k_scale + head * cache.k_scale_stride) *
               (format == Fp8::fn ? Fp8Widener<fp16_t, Fp8::fn>::kFactor
                                  : Fp8Widener<fp16_t, Fp8::fnuz>::kFactor);
    }
};

} // namespace sparge::prediction
