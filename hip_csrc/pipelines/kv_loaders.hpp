// The ways in which a tile of K or V gets from global memory into the stages, through registers.
//
// `request` starts one of a stage's loads. Once all have arrived, `land` writes one part to LDS.
#pragma once

#include "pipelines/lds_stage.hpp"
#include "pipelines/rows.hpp"

namespace sparge::attention {

// Cuts the tiles of one head into stages of up to 2 KiB a wave, taking the panels key by key.
// Where a stage has less, some waves repeat the work of others.
template <class C, class T, bool RowsAreKeys, int MinStages = 1>
class TileLoader {
public:
    using Element = T;
    using Tiles = std::conditional_t<RowsAreKeys, Blocks<T, C::kBlockN, C::kHeadDim>,
                                     Blocks<T, C::kHeadDim, C::kBlockN>>;
    using Layout = LdsStage<typename C::Shape>;

    static constexpr int kPanelBytes = kPanel * kPanel * sizeof(T);
    static constexpr int kPanels = C::kKeyPanels * C::kChannelPanels;
    static constexpr int kStagePanels =
        ck::min(kPanels / MinStages, C::kWaves * 2048 / kPanelBytes);
    static constexpr int kStages = kPanels / kStagePanels;
    static constexpr int kStageSteps = kStagePanels * PanelGemm<T, typename C::Shape>::kSteps;
    static constexpr int kLdsBytes = Layout::strip(kStagePanels * Layout::template kStrips<T>);

    // Before the stage's first request. Stage 0 must come first.
    CK_TILE_DEVICE void seek(int block, int stage) {
        if (stage == 0) {
            source_ = tile_ = tiles_[block];
            return;
        }
        const int key = stage * kStagePanels / C::kChannelPanels * kPanel;
        const int channel = stage * kStagePanels % C::kChannelPanels * kPanel;
        source_ = RowsAreKeys ? tile_.from(key, channel * sizeof(T))
                              : tile_.from(channel, key * sizeof(T));
    }

protected:
    // A stage's extent, in panels.
    static constexpr int kChannelSpan = ck::min(kStagePanels, C::kChannelPanels);
    static constexpr int kKeySpan = kStagePanels / kChannelSpan;

    CK_TILE_DEVICE explicit TileLoader(const Tiles& tiles) : tiles_(tiles) {}

    Tiles tiles_;
    Rows tile_;
    Rows source_;
};

// Copies rows as they are. Neighbouring lanes take neighbouring pieces of 16 bytes.
template <class C, class T, bool RowsAreKeys, int MinStages = 1>
class CopyingLoader : public TileLoader<C, T, RowsAreKeys, MinStages> {
    using Base = TileLoader<C, T, RowsAreKeys, MinStages>;
    using Layout = typename Base::Layout;

    static constexpr uint32_t kStrips = Layout::template kStrips<T>;
    static constexpr uint32_t kRowPieces =
        (RowsAreKeys ? Base::kChannelSpan : Base::kKeySpan) * kStrips;
    static constexpr uint32_t kPieces = Base::kStagePanels * kPanel * kStrips;
    static constexpr uint32_t kThreads = ck::min<uint32_t>(C::kWaves * kWaveSize, kPieces);

public:
    static constexpr int kParts = kPieces / kThreads;

    struct Held {
        Words<4> parts[kParts];
    };

    CK_TILE_DEVICE CopyingLoader(const typename Base::Tiles& tiles, uint32_t thread)
        : Base(tiles), destination_(destination(thread % kThreads)) {
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
            const uint32_t piece = part * kThreads + thread % kThreads, row = piece / kRowPieces;
            const int source_row = row / kPanel * kPanel + C::Shape::column_in_row(row % kPanel);
            offsets_[part] = source_row * tiles.pitch() + piece % kRowPieces * Layout::kPiece;
        }
    }

    CK_TILE_DEVICE void request(Held& held, int part) const {
        held.parts[part] = this->source_.template load<4>(offsets_[part]);
    }

    CK_TILE_DEVICE void land(Held& held, int part, int /*stage*/, RealKeys, LdsByte* slot) const {
        lds_words<4>(slot + destination_ + destination(part * kThreads)) = held.parts[part];
    }

private:
    static constexpr int destination(uint32_t piece) {
        const uint32_t row = piece / kRowPieces, down = row / kPanel;
        const uint32_t across = piece % kRowPieces / kStrips;
        const uint32_t panel =
            RowsAreKeys ? down * Base::kChannelSpan + across : across * Base::kChannelSpan + down;
        return Layout::template offset<T>(panel, row % kPanel, piece % kStrips);
    }

    int destination_;
    int offsets_[kParts];
};

// Transposes 16-bit V, since the MFMA wants a channel's keys side by side. Each wave moves one
// panel of a stage, and each lane 4 keys x 4 channels of it.
template <class C>
class TransposingLoader : public TileLoader<C, typename C::Element, true> {
    using T = typename C::Element;
    using Base = TileLoader<C, T, true>;

public:
    static constexpr int kParts = 4; // a key to each request, and a channel to each landing

    struct Held {
        Words<2> keys[kParts];
    };

    CK_TILE_DEVICE TransposingLoader(const typename Base::Tiles& tiles, uint32_t thread)
        : Base(tiles) {
        // 16 neighbouring lanes take 8 groups of keys in 2 runs, whose rows are on different banks.
        constexpr uint32_t kRun = C::Shape::kRun;
        const uint32_t panel = own_panel(thread), key = first_key(thread);
        const uint32_t rest = thread % kWaveSize / 16 * 4;
        const uint32_t channel = thread % 2 * kRun + rest % kRun + rest / kRun * 2 * kRun;
        destination_ =
            Base::Layout::template offset<T>(panel, C::Shape::row_of_column(channel), key / 8) +
            key % 8 * sizeof(T);
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
            offsets_[part] = (panel / Base::kChannelSpan * kPanel + key + part) * tiles.pitch() +
                             (panel % Base::kChannelSpan * kPanel + channel) * sizeof(T);
        }
    }

    CK_TILE_DEVICE void request(Held& held, int part) const {
        held.keys[part] = this->source_.template load<2>(offsets_[part]);
    }

    CK_TILE_DEVICE void land(Held& held, int part, int stage, RealKeys real, LdsByte* slot) const {
        if (C::kMasked && part == 0 && is_set(real.any_padding)) [[unlikely]] {
            clear_padding(held, stage, real);
        }
        const auto two_keys = [&](int key) {
            return zip_halves(held.keys[key][part / 2], held.keys[key + 1][part / 2], part % 2);
        };
        lds_words<2>(slot + destination_ + part * Base::Layout::kPiece) = {two_keys(0),
                                                                           two_keys(2)};
    }

private:
    static CK_TILE_DEVICE uint32_t own_panel(uint32_t thread) {
        return thread / kWaveSize % Base::kStagePanels;
    }
    static CK_TILE_DEVICE uint32_t first_key(uint32_t thread) { return thread / 2 % 8 * 4; }

    // A padded key has weight 0, but its value may be NaN.
    static CK_TILE_DEVICE void clear_padding(Held& held, int stage, RealKeys real) {
        const uint32_t thread = fresh_thread();
        const uint32_t panel = stage * Base::kStagePanels + own_panel(thread);
        const uint32_t own = real.of_panel(panel / C::kChannelPanels) >> first_key(thread);
#pragma unroll
        for (int key = 0; key < kParts; ++key) {
            held.keys[key] &= __builtin_amdgcn_sbfe(own, key, 1);
        }
    }

    int destination_;
    int offsets_[kParts];
};

// Takes V's place in a kernel that only scores.
struct NoLoader {
    using Tiles = Blocks<char, 1, 1>;
    static constexpr int kStages = 0, kStageSteps = 0, kLdsBytes = 0;
    struct Held {};

    CK_TILE_DEVICE NoLoader(const Tiles&, uint32_t /*thread*/) {}
};

// fp8 V was transposed when it was quantised.
template <class C>
using ValueLoader =
    std::conditional_t<C::kFp8, CopyingLoader<C, ck::fp8_t, false>, TransposingLoader<C>>;

} // namespace sparge::attention
