// The fifth product, dQ += dS K. It sums over the keys, which lie across lanes and waves, so dS
// passes through LDS, transposed. Each wave then takes 16 channels, and adds them to fp32 sums.
#pragma once

#include "pipelines/backward/config.hpp"
#include "pipelines/lds_stage.hpp"

namespace sparge::attention::backward {

// Addresses are worked out where they are used, since no register is free to keep them.
template <class C>
class QueryGradient {
    using T = typename C::Element;
    using Small = WaveShape<16>;
    using Layout = LdsStage<Small>;
    using Mfma = decltype(mfma_for<T, Small::kSize>());

    static constexpr int kAcross = C::kHeadDim / Small::kSize; // waves that share their queries
    static constexpr int kOutputs = 2 * kAcross / C::kWaves;   // of 16 x 16, in a wave
    static constexpr int kRowBytes = kPanel * sizeof(T);
    static constexpr int kPanelBytes = C::kHeadDim * kRowBytes; // of one wave's keys
    static constexpr int kKeysAhead = 4;                        // panels

public:
    using Sums = Blocks<float, kSlab, C::kHeadDim>;

    static constexpr int kLdsBytes = Layout::template offset<T>(C::kWaves, 0, 0);

    CK_TILE_DEVICE QueryGradient(void* transposed_keys, uint32_t wave, LdsByte* d_scores)
        : memory_{static_cast<char*>(transposed_keys) + uint64_t{blockIdx.x} * kKeyBytes, kRowBytes,
                  kKeyBytes},
          wave_(wave), d_scores_(d_scores) {}

    static CK_TILE_DEVICE Sums sums_of(const BackwardArgs& args, int batch, int head) {
        const int length = args.other.length;
        return {packed(args.dq_sums, args.heads, length, C::kHeadDim), batch, head, length};
    }

    // Neither registers nor gfx942's LDS have room for K a second time, so the workgroup keeps it
    // in global memory as [key panel, channel, key]. A wait and a barrier must follow.
    CK_TILE_DEVICE void transpose_keys(const PackedPanel<T> (&keys)[C::kChannelPanels]) const {
        const int own = wave_ * kPanelBytes + C::Shape::first_column() * kRowBytes +
                        C::Shape::row(0) * sizeof(T);
#pragma unroll
        for (int cell = 0; cell < C::kChannelPanels * kPerLane; ++cell) {
            const int channel = cell / kPerLane * kPanel + cell % kPerLane;
            const ck::thread_buffer<uint16_t, 1> half{half_of(keys[cell / kPerLane], cell)};
            ck::amd_buffer_store_impl<uint16_t, 1>(half, memory_.buffer(),
                                                   own + channel * kRowBytes, 0);
        }
    }

    // With the smaller head size, the transposed keys do fit in registers.
    CK_TILE_DEVICE void start() {
        if constexpr (!C::kLean) {
            request_keys(0, C::kWaves, key_offset());
        }
    }

    // Where this lane's cells of dS go: each to its query's row, beside those of the other keys.
    CK_TILE_DEVICE LdsByte* place() const {
        const uint32_t thread = fresh_thread(), key = C::Shape::row(0, thread);
        return d_scores_ + key % 8 * sizeof(T) +
               Layout::template offset<T>(wave_, C::Shape::first_column(thread), key / 8);
    }

    static CK_TILE_DEVICE void share(const PackedPanel<T>& d_scores, int cell, LdsByte* place) {
        *(__attribute__((address_space(3))) uint16_t*)(place + cell * Layout::kPiece) =
            half_of(d_scores, cell);
    }

    // Once this wave has shared its dS. Only the chunks among `members` have any. The two
    // barriers also serve the next slab, which lands between them.
    template <class Buffer>
    CK_TILE_DEVICE void add(uint32_t members, Rows sums, Buffer& next_slab) {
        const int offset = key_offset();
        if constexpr (C::kLean) {
            request_keys(0, kKeysAhead, offset);
        }
        const uint32_t lane = fresh_thread() % kWaveSize;
        LdsByte* rows = d_scores_ + Layout::strip(lane / Small::kSize) +
                        (first_query() + Small::row(0, lane)) * Layout::kPiece;
        ck::fp32x4_t outputs[kOutputs] = {};
        Words<4> fragments[C::kWaves][kOutputs];
        const auto read = [&](int panel) {
#pragma unroll
            for (int i = 0; i < kOutputs; ++i) {
                fragments[panel][i] = lds_words<4>(rows + Layout::fragment_offset(2 * panel + i));
            }
        };
        lds_barrier();
        read(0);
        keep_order();
        next_slab.land();
#pragma unroll
        for (int panel = 0; panel < C::kWaves; ++panel) {
            keep_order();
            if (panel + 1 < C::kWaves) {
                read(panel + 1);
            } else {
                lds_barrier();
                next_slab.read_first();
            }
            if (__builtin_expect(is_set(members >> panel * kPanel / kChunk * 2 & 3), 1)) {
                multiply(outputs, fragments[panel], keys_[panel]);
            }
            if (C::kLean && panel + kKeysAhead < C::kWaves) {
                request_keys(panel + kKeysAhead, 1, offset);
            }
        }
        keep_order();
        add_atomically(outputs, sums);
    }

private:
    static constexpr int kKeyBytes = C::kWaves * kPanelBytes;

    static CK_TILE_DEVICE uint16_t half_of(const PackedPanel<T>& panel, int cell) {
        return uint32_t(panel.words[cell % kPerLane / 2]) >> cell % 2 * 16;
    }

    CK_TILE_DEVICE int first_query() const { return wave_ % C::kWaves / kAcross * Small::kSize; }
    CK_TILE_DEVICE int channel(uint32_t thread) const {
        return wave_ % kAcross * Small::kSize + Small::row(0, thread);
    }

    CK_TILE_DEVICE int key_offset() const {
        const uint32_t thread = fresh_thread();
        return channel(thread) * kRowBytes + Small::first_column(thread) * sizeof(T);
    }

    CK_TILE_DEVICE void request_keys(int first, int count, int offset) {
#pragma unroll
        for (int panel = first; panel < first + count; ++panel) {
            keys_[panel] = ck::bit_cast<Words<4>>(ck::amd_buffer_load_impl<int32_t, 4>(
                memory_.buffer(), offset, panel * kPanelBytes));
        }
    }

    static CK_TILE_DEVICE void multiply(ck::fp32x4_t (&outputs)[kOutputs],
                                        const Words<4> (&fragments)[kOutputs], Words<4> keys) {
        if constexpr (kGfx950) {
#pragma unroll
            for (int i = 0; i < kOutputs; ++i) {
                WideMfma<T, Small::kSize>{}(outputs[i], fragments[i], keys);
            }
        } else {
#pragma unroll
            for (int step = 0; step < 2 * kOutputs; ++step) {
                const auto operand = [word = step / kOutputs * 2](Words<4> words) {
                    return ck::bit_cast<typename Mfma::AVecType>(
                        Words<2>{words[word], words[word + 1]});
                };
                Mfma{}(outputs[step % kOutputs], operand(fragments[step % kOutputs]),
                       operand(keys));
            }
        }
    }

    // Each 16 lanes add to 64 adjacent bytes, which is the unit in which atomics are served.
    CK_TILE_DEVICE void add_atomically(const ck::fp32x4_t (&outputs)[kOutputs], Rows sums) const {
        const uint32_t thread = fresh_thread();
        const int query = first_query() + thread % kWaveSize / Small::kSize * 4;
        uint32_t first = (query * C::kHeadDim + channel(thread)) * sizeof(float);
        asm("" : "+v"(first)); // so that the rest becomes the instructions' constants
#pragma unroll
        for (int i = 0; i < 4 * kOutputs; ++i) {
            const int step = (i / 4 * Small::kSize + i % 4) * C::kHeadDim * sizeof(float);
            ck::amd_buffer_atomic_add_impl<float, 1>({outputs[i / 4][i % 4]}, sums.buffer(),
                                                     first + step, 0);
        }
    }

    const Rows memory_;
    const uint32_t wave_;
    LdsByte* const d_scores_;
    Words<4> keys_[C::kWaves];
};

} // namespace sparge::attention::backward
