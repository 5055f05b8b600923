// The schedule of the loads: K's stages and then V's, for one tile after another.
#pragma once

#include "pipelines/kv_loaders.hpp"

namespace sparge::attention {

// While stage s is multiplied, stage s + 1 lands and stage s + 2 is requested. The stages past a
// tile's last are the first of the next tile, wherever that lies, so a jump adds no wait.
template <class C, class Values_ = ValueLoader<C>>
class KvPipeline {
public:
    using Keys = KeyLoader<C>;
    using Values = Values_;

    static constexpr int kStages = Keys::kStages + Values::kStages;

    // Requests the first two stages of tile `block`, of a sequence of `length` keys. A pipeline
    // that starts `midway` through a kernel takes no registers before it starts.
    CK_TILE_DEVICE KvPipeline(const AttentionOperand& k, const AttentionOperand& v, int length,
                              int batch, int kv_head, int block, bool midway = false)
        : keys_({k, batch, kv_head, length}, midway),
          values_(value_tiles(v, length, batch, kv_head), midway) {
        request<0>(block, ring_.slot(0));
        request<1>(block, ring_.slot(1));
    }

    // Returns stage N of tile `block`, complete in LDS. Every wave must acquire every stage
    // in order, and be done with one before it acquires the next: the barrier then also frees the
    // previous stage's slot. A negative `next_block` loads nothing.
    template <int N>
    CK_TILE_DEVICE LdsByte* acquire(int block, RealKeys real, int next_block) {
        constexpr int kLanding = (N + 1) % kStages, kRequested = (N + 2) % kStages;
        // Loads return in order, so only the following stage's may still be in flight. Loads to
        // registers are needed right after the barrier.
        stage_barrier<is_key(kLanding) ? Keys::kDirectLoads : Values::kDirectLoads>();
        if constexpr (!is_key(kLanding)) {
            values_.land(kLanding - Keys::kStages, real, ring_.slot(N + 1));
        }
        request<kRequested>(N + 2 < kStages ? block : next_block, ring_.slot(N + 2));
        __builtin_amdgcn_sched_barrier(0); // or the loads sink below the MFMAs that hide them
        return ring_.slot(N);
    }

    CK_TILE_DEVICE void next_tile() { ring_.advance(kStages); }

    // Waits for every load of the wave.
    static CK_TILE_DEVICE void drain() { ck::s_waitcnt<0>(); }

private:
    static constexpr bool is_key(int stage) { return stage < Keys::kStages; }

    template <int N>
    CK_TILE_DEVICE void request(int block, LdsByte* slot) {
        if constexpr (is_key(N)) {
            keys_.request(block, N, slot);
        } else {
            values_.request(block, N - Keys::kStages, slot);
        }
    }

    static CK_TILE_DEVICE typename Values::Tiles value_tiles(const AttentionOperand& v, int length,
                                                             int batch, int kv_head) {
        if constexpr (C::kFp8) { // whole tiles, with a row for each channel
            const AttentionOperand transposed{v.data, v.batch_stride, v.head_stride, kTileKeys};
            return {transposed, batch, kv_head,
                    ck::integer_divide_ceil(length, kTileKeys) * C::kHeadDim};
        } else {
            return {v, batch, kv_head, length};
        }
    }

    StageRing<C::kWaves> ring_;
    Keys keys_;
    Values values_;
};

} // namespace sparge::attention
