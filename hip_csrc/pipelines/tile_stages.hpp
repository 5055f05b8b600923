// How a tile of K or V is cut into the stages that pass through LDS.
#pragma once

#include "pipelines/lds_stage.hpp"
#include "pipelines/rows.hpp"

namespace sparge::attention {

// Where one of a thread's loads lies, from its stage's first row and byte.
struct StagePlace {
    uint32_t row;
    uint32_t byte;
};

// Cuts a tile into stages of up to 2 KiB a wave, taking the panels key by key.
// Where a stage has less, some waves repeat the work of others. At 192 channels it has 32 keys.
// `KeySpan` sets a stage's panels of keys instead.
template <class C, class T, bool RowsAreKeys, int MinStages = 1, int KeySpan = (C::kHeadDim > 128)>
struct TileStages {
    using Config = C;
    using Element = T;
    using Tiles = std::conditional_t<RowsAreKeys, Blocks<T, C::kBlockN, C::kHeadDim>,
                                     Blocks<T, C::kHeadDim, C::kBlockN>>;
    using Layout = LdsStage<typename C::Shape>;

    static constexpr int kPanelBytes = kPanel * kPanel * sizeof(T);
    static constexpr int kPanels = C::kKeyPanels * C::kChannelPanels;
    static constexpr int kStagePanels =
        KeySpan ? KeySpan * C::kChannelPanels
                : ck::min(kPanels / MinStages, C::kWaves * 2048 / kPanelBytes);
    static constexpr int kStages = kPanels / kStagePanels;
    static constexpr int kStageSteps = kStagePanels * PanelGemm<T, typename C::Shape>::kSteps;
    static constexpr int kLdsBytes = Layout::strip(kStagePanels * Layout::template kStrips<T>);

    // A stage's extent, in panels.
    static constexpr int kChannelSpan = ck::min(kStagePanels, C::kChannelPanels);
    static constexpr int kKeySpan = kStagePanels / kChannelSpan;

    static constexpr int kStageSlabs = kKeySpan * kPanel / kSlabKeys;

    static constexpr bool kRowImage = false;

    static CK_TILE_DEVICE Words<4> read(LdsByte* slot, int fragment) {
        return lds_words<4>(slot + Layout::lane_offset() + Layout::fragment_offset(fragment));
    }

    // Within its tile.
    static constexpr StagePlace start_of(uint32_t stage) {
        constexpr uint32_t kBytes = sizeof(T);
        const uint32_t key = stage * kStagePanels / C::kChannelPanels * kPanel;
        const uint32_t channel = stage * kStagePanels % C::kChannelPanels * kPanel;
        return RowsAreKeys ? StagePlace{key, channel * kBytes} : StagePlace{channel, key * kBytes};
    }
};

} // namespace sparge::attention
