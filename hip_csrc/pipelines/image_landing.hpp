// Where gfx950's loads put the stages of K and V, and how the fragments are read from there.
#pragma once

#include "pipelines/row_image.hpp"
#include "pipelines/tile_stages.hpp"

namespace sparge::attention {

// With wide MFMAs a stage passes in half the time, so it has up to 4 KiB a wave. K and V have the
// same keys in theirs, and at least two each.
template <class C>
constexpr int kImageKeySpan =
    ck::max(ck::min(C::kKeyPanels / 2, 2 * C::kWaves / C::kChannelPanels), 1);

// Copies K or V into a RowImage, a chunk to each load. Wave w loads from slab `w % kStageSlabs`, if
// there are waves enough. Where the keys are too narrow to give all lanes work, they are repeated.
template <class C, class T, bool Values, int KeySpan = kImageKeySpan<C>,
          class Side = std::conditional_t<Values, ValueSide<C>, C>>
class ImageLanding : public TileStages<Side, T, true, 1, KeySpan> {
    using Base = TileStages<Side, T, true, 1, KeySpan>;

public:
    using Image = RowImage<typename C::Shape, KeySpan * kPanel>;

private:
    static constexpr uint32_t kKeyBytes = Side::kHeadDim * sizeof(T);
    static constexpr uint32_t kDown = KeySpan * kPanel / Image::kChunkTokens; // chunks
    static constexpr uint32_t kAcross =
        ck::max<uint32_t>((kKeyBytes - 1) / Image::kChunkWidth + 1, C::kWaves / kDown);

public:
    static constexpr bool kRowImage = true;
    static constexpr int kLdsBytes = Image::bytes(kAcross * Image::kChunkWidth);
    static constexpr int kParts = kDown * kAcross / C::kWaves;
    static constexpr int kWords = 4;

    struct Held {
        Words<kWords> parts[kParts];
    };

    CK_TILE_DEVICE explicit ImageLanding(uint32_t thread)
        : first_chunk_(scalar(chunk_offset(thread, 0))) {}

    static constexpr StagePlace source(uint32_t thread, int part) {
        const auto [key, byte] = corner(thread, part);
        const uint32_t lane = thread % kWaveSize;
        return {key + Image::token_of(lane), (byte + Image::byte_of(lane)) % kKeyBytes};
    }

    // Where the wave's part goes. The empty assembly keeps the sums from each taking a register.
    CK_TILE_DEVICE LdsByte* chunk(int part, LdsByte* slot) {
        first_chunk_ = scalar(first_chunk_);
        asm volatile("" : "+s"(first_chunk_));
        return slot + first_chunk_ + (chunk_offset(0, part) - chunk_offset(0, 0));
    }

    CK_TILE_DEVICE void land(Held& held, int part, int stage, RealKeys real, LdsByte* slot) {
        own_piece(part, slot, threadIdx.x) = held.parts[part];
        if (part == kParts - 1) {
            mend(stage, real, slot);
        }
    }

    // A padded key has weight 0, but its value may be NaN. This wave's parts must have arrived.
    CK_TILE_DEVICE void mend(int stage, RealKeys real, LdsByte* slot) {
        if (Values && C::kMasked && is_set(real.any_padding)) [[unlikely]] {
            const uint32_t thread = fresh_thread();
#pragma unroll
            for (int part = 0; part < kParts; ++part) {
                const uint32_t key = stage * KeySpan * kPanel + source(thread, part).row;
                if ((real.of_panel(key / kPanel) >> key % kPanel & 1) == 0) {
                    own_piece(part, slot, thread) = 0;
                }
            }
        }
    }

    static CK_TILE_DEVICE Words<4> read(LdsByte* slot, int fragment) {
        const int panel = fragment / sizeof(T), within = fragment % sizeof(T);
        const int key = panel / Side::kChannelPanels * kPanel;
        const int channel = panel % Side::kChannelPanels * kPanel;
        return Values ? Image::read_transposed(slot, key, channel, within)
                      : Image::template read<T>(slot, key, channel, within);
    }

private:
    static constexpr StagePlace corner(uint32_t thread, int part) {
        constexpr uint32_t kSlabs = Base::kStageSlabs;
        const uint32_t wave = thread / kWaveSize;
        const uint32_t turn = wave % kSlabs * ck::max(C::kWaves / kSlabs, 1u) + wave / kSlabs;
        const uint32_t chunk = turn * kParts + part;
        return {chunk / kAcross * Image::kChunkTokens, chunk % kAcross * Image::kChunkWidth};
    }

    static constexpr int chunk_offset(uint32_t thread, int part) {
        const auto [key, byte] = corner(thread, part);
        return Image::offset(key, byte);
    }

    CK_TILE_DEVICE auto& own_piece(int part, LdsByte* slot, uint32_t thread) {
        return lds_words<kWords>(chunk(part, slot) + thread % kWaveSize * Image::kPiece);
    }

    int first_chunk_;
};

} // namespace sparge::attention
