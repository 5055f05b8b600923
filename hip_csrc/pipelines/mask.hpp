// Which keys of a masked tile a query row sees.
#pragma once

#include "pipelines/rows.hpp"

namespace sparge::attention {

// Without `Masked`, only the end of the sequence hides keys.
template <bool Masked>
class RowMask {
public:
    CK_TILE_DEVICE RowMask(const AttentionArgs& args, int batch, int row)
        : seq_k_(args.seq_k), first_(Masked ? row + args.min_offset : 0),
          end_(Masked ? ck::min(row + args.max_offset + 1, args.seq_k) : args.seq_k),
          real_(Masked && args.key_mask ? args.key_mask + batch * args.key_mask_stride : nullptr) {}

    CK_TILE_DEVICE RealKeys real_keys(int block) const {
        if (!real_) {
            return {};
        }
        const uint8_t low = load_lane_byte(real_, block * kTileKeys, seq_k_);
        const uint8_t high = load_lane_byte(real_, block * kTileKeys + kWaveSize, seq_k_);
        return {__builtin_amdgcn_ballot_w64(low != 0), __builtin_amdgcn_ballot_w64(high != 0)};
    }

    // From here on only `RealKeys` hides anything.
    CK_TILE_DEVICE void lift_window() {
        first_ = 0;
        end_ = seq_k_;
    }

    // Hidden scores are replaced rather than added to, since a hidden key may hold anything.
    // Returns whether this lane sees any key.
    template <class Scores>
    CK_TILE_DEVICE bool apply_mask(Scores (&scores)[kKeyPanels], int block, RealKeys real,
                                   float hidden = -INFINITY) const {
        const int own = lane_half() * kPerLane;
        uint32_t any = 0;
#pragma unroll
        for (int panel = 0; panel < kKeyPanels; ++panel) {
            const uint32_t seen =
                real.of_panel(panel) >> own & in_window(block * kTileKeys + panel * kPanel + own);
            any |= seen;
#pragma unroll
            for (int i = 0; i < kPerLane; ++i) {
                float& score = scores[panel].get_thread_buffer()[i];
                score = select(__builtin_amdgcn_sbfe(seen, i, 1), score, hidden);
            }
        }
        return any != 0;
    }

private:
    // `condition` is all ones or all zeros. This takes one instruction, and a comparison three.
    static CK_TILE_DEVICE float select(uint32_t condition, float yes, float no) {
        asm("" : "+v"(condition));
        return ck::bit_cast<float>((ck::bit_cast<uint32_t>(yes) & condition) |
                                   (ck::bit_cast<uint32_t>(no) & ~condition));
    }

    // One bit for each of the 16 keys from `key` on.
    CK_TILE_DEVICE uint32_t in_window(int key) const {
        const auto before = [&](int limit) {
            return (1u << ck::clamp(limit - key, 0, kPerLane)) - 1;
        };
        return Masked ? before(end_) & ~before(first_) : before(end_);
    }

    int seq_k_;
    int first_;
    int end_;
    const uint8_t* real_;
};

} // namespace sparge::attention
