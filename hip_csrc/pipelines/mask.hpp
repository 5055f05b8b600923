// Which keys of a masked tile a query row sees.
#pragma once

#include "pipelines/element_mask.hpp"
#include "pipelines/tile_scores.hpp"

namespace sparge::attention {

// Bit `bit` of `shown` chooses between the two. This takes two instructions, and a comparison more.
CK_TILE_DEVICE float select_by_bit(uint32_t shown, int bit, float yes, float no) {
    uint32_t ones = __builtin_amdgcn_sbfe(shown, bit, 1);
    asm("" : "+v"(ones));
    return ck::bit_cast<float>((ck::bit_cast<uint32_t>(yes) & ones) |
                               (ck::bit_cast<uint32_t>(no) & ~ones));
}

// In an unmasked instance, only the end of the sequence hides keys. `Call` has that length and the
// window's offsets.
template <class C, class Call>
class WindowMask {
    using Shape = typename C::Shape;

public:
    CK_TILE_DEVICE explicit WindowMask(Call call) : call_(call) {}

    CK_TILE_DEVICE Span window(int query) const {
        if constexpr (C::kMasked) {
            return {query + call_.min_offset, ck::min(query + call_.max_offset + 1, call_.seq_k)};
        }
        return {0, call_.seq_k};
    }

    // For the lane's row `row`, which holds `query`. Returns whether the lane sees any of its keys.
    CK_TILE_DEVICE bool apply_mask(TileScores<C>& scores, int row, int query, int block,
                                   RealKeys real) const {
        const auto [first, end] = window(query);
        return keep_only(scores, row, first - block * C::kBlockN, end - block * C::kBlockN, real,
                         -INFINITY);
    }

    // Keeps the real keys among the tile's first .. end - 1. The other scores are replaced rather
    // than added to, since a hidden key may hold anything.
    static CK_TILE_DEVICE bool keep_only(TileScores<C>& scores, int row, int first, int end,
                                         RealKeys real, float hidden) {
        const int own = Shape::first_column(fresh_thread());
        uint32_t any = 0;
#pragma unroll
        for (int number = 0; number < C::kKeyPanels; ++number) {
            const uint32_t seen = real.of_panel(number) >> own &
                                  Span{first - own, end - own}.bits<Shape::kRun>(number * kPanel);
            any |= seen;
            scores.panels[number].update([&](float x, int i) {
                return i / Shape::kRun == row ? select_by_bit(seen, i % Shape::kRun, x, hidden) : x;
            });
        }
        return any != 0;
    }

protected:
    Call call_;
};

// The same, with the key padding of one batch item.
template <class C>
class RowMask : public WindowMask<C, const AttentionArgs&> {
public:
    CK_TILE_DEVICE RowMask(const AttentionArgs& args, int batch)
        : RowMask::WindowMask(args),
          real_(C::kMasked && args.key_mask ? args.key_mask + batch * args.key_mask_stride
                                            : nullptr) {}

    CK_TILE_DEVICE RealKeys real_keys(int block) const {
        if (!real_) {
            return {};
        }
        const auto word = [&](int first) {
            return __builtin_amdgcn_ballot_w64(load_lane_byte(real_, first, this->call_.seq_k) !=
                                               0);
        };
        const int first = block * C::kBlockN;
        return {word(first), C::kBlockN > kWaveSize ? word(first + kWaveSize) : ~uint64_t{0}};
    }

private:
    const uint8_t* real_;
};

} // namespace sparge::attention
