// Which keys of a masked tile a query row sees.
#pragma once

#include "pipelines/rows.hpp"

namespace sparge::attention {

// Without `Masked`, only the end of the sequence hides keys.
template <bool Masked>
class RowMask {
public:
    CK_TILE_DEVICE RowMask(const AttentionArgs& args, int batch, int row)
        : seq_k_(args.seq_k), first_(Masked ? row + args.band_low : 0),
          end_(Masked ? ck::min(row + args.band_high + 1, args.seq_k) : args.seq_k),
          real_(Masked && args.key_mask ? args.key_mask + batch * args.key_mask_stride : nullptr) {}

    // Hidden scores are replaced rather than added to, since a hidden key may hold anything.
    template <class Scores>
    CK_TILE_DEVICE void apply(Scores (&scores)[kKeyPanels], int block) const {
        uint64_t real[] = {~uint64_t{0}, ~uint64_t{0}};
        if (real_) {
            const uint8_t low = load_lane_byte(real_, block * kTileKeys, seq_k_);
            const uint8_t high = load_lane_byte(real_, block * kTileKeys + kWaveSize, seq_k_);
            real[0] = __builtin_amdgcn_ballot_w64(low != 0);
            real[1] = __builtin_amdgcn_ballot_w64(high != 0);
        }
#pragma unroll
        for (int panel = 0; panel < kKeyPanels; ++panel) {
            const int key = panel * kPanel + lane_half() * kPerLane;
            const uint32_t real_keys = real[panel / 2] >> key % kWaveSize;
            const uint32_t seen = real_keys & in_band(block * kTileKeys + key);
#pragma unroll
            for (int i = 0; i < kPerLane; ++i) {
                float& score = scores[panel].get_thread_buffer()[i];
                score = seen >> i & 1 ? score : -INFINITY;
            }
        }
    }

private:
    // One bit for each of the 16 keys from `key` on.
    CK_TILE_DEVICE uint32_t in_band(int key) const {
        const auto before = [&](int limit) { return (1u << ck::clamp(limit - key, 0, kPerLane)) - 1; };
        return Masked ? before(end_) & ~before(first_) : before(end_);
    }

    int seq_k_;
    int first_;
    int end_;
    const uint8_t* real_;
};

} // namespace sparge::attention
