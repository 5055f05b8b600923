// The ways in which a tile of K or V gets from global memory into the stages.
//
// A stream has `kStages` stages per tile. `request` starts a stage's global loads, and `land`
// finishes it after they have arrived. `panel(stage, i)` says what the i-th panel of a stage holds.
#pragma once

#include "pipelines/rows.hpp"
#include "pipelines/stage.hpp"

namespace sparge::attention {

struct PanelIndex {
    int keys;
    int channels;
};

// Goes through the tiles of one head, `StageRows` rows at a time.
template <class Tiles, int StageRows>
struct StageCursor {
    Tiles tiles;
    Rows rows = {};

    // A tile's stages must be visited in order.
    CK_TILE_DEVICE void move_to(int block, int stage) {
        if (stage == 0) {
            rows = tiles[block];
        } else {
            rows.drop_first(StageRows);
        }
    }
};

// Copies a [Height, Width] tile straight to LDS, with no registers in between. Line l of a stage
// holds one row from each of its groups of 32 rows.
template <class T, int Height, int Width, int Waves, bool RowsAreKeys>
class DirectStream {
    static constexpr int kRowBytes = Width * sizeof(T);
    static constexpr int kStageRows = kPanel * kLineBytes / kRowBytes;
    static constexpr int kWaveLines = kPanel / Waves;

    // A load's immediate offset moves both its LDS and its global address. Using it for the line
    // saves an update of M0 per load. The lanes' offsets undo it on the global side, and to keep
    // them positive the buffer starts this many bytes early.
    static constexpr int kHeadroom = (kWaveLines - 1) * kLinePitch;
    static_assert(kHeadroom < 4096, "the immediate offset has 12 bits");

public:
    using Tiles = Blocks<T, Height, Width>;
    static constexpr int kStages = Height / kStageRows;
    static constexpr int kDirectLoads = kWaveLines;

    CK_TILE_DEVICE explicit DirectStream(const Tiles& tiles)
        : cursor_{tiles}, first_line_(ck::get_warp_id() * kWaveLines) {
        cursor_.tiles.start_early(kHeadroom);
        const int byte = threadIdx.x % kWaveSize * 4;
#pragma unroll
        for (int i = 0; i < kWaveLines; ++i) {
            const int line = first_line_ + i;
            const int row = byte / kRowBytes * kPanel + (RowsAreKeys ? key_on_line(line) : line);
            offsets_[i] = row * tiles.pitch() + byte % kRowBytes + kHeadroom - i * kLinePitch;
        }
    }

    static constexpr PanelIndex panel(int stage, int i) {
        const int n = stage * kStagePanels<T> + i;
        const int row = n / (Width / kPanel), column = n % (Width / kPanel);
        return RowsAreKeys ? PanelIndex{row, column} : PanelIndex{column, row};
    }

    CK_TILE_DEVICE void request(int block, int stage, LdsByte* slot) {
        cursor_.move_to(block, stage);
        const auto buffer = ck::make_wave_buffer_resource(cursor_.rows.data, cursor_.rows.extent);
        ck::m0_set_with_memory(uint32_t(uintptr_t(slot)) + first_line_ * kLinePitch);
        // With the builtin, the compiler would wait for all loads before any LDS read. Around
        // assembly it adds nothing, not even the wait states that a fresh M0 and descriptor need.
        asm volatile("s_nop 4" : : "s"(buffer));
#pragma unroll
        for (int i = 0; i < kWaveLines; ++i) {
            asm volatile("buffer_load_dword %0, %1, 0 offen offset:%2 lds"
                         :
                         : "v"(offsets_[i]), "s"(buffer), "n"(i * kLinePitch)
                         : "memory");
        }
    }

    CK_TILE_DEVICE void land(int, RealKeys, LdsByte*) const {}

private:
    StageCursor<Tiles, kStageRows> cursor_;
    int first_line_;
    int offsets_[kWaveLines];
};

// Brings 16-bit V through registers, where it is transposed: the MFMA wants a channel's keys
// side by side. Each wave moves whole panels, and each lane 4 keys x 4 channels of a panel.
template <class T, int HeadDim, int Waves>
class TransposingStream {
    static constexpr int kChannelPanels = HeadDim / kPanel;
    static constexpr int kStageKeys = kPanel * kStagePanels<T> / kChannelPanels;
    static constexpr int kWavePanels = kStagePanels<T> / Waves;

    // Elements move in pairs: of channels before the transposition, and of keys after it.
    using Two = int32_t;
    static constexpr int kTwos = kPanel / 2;

    // 16 neighbouring lanes take 8 groups of keys x 2 groups of channels, so that their LDS writes
    // fall on different banks.
    template <class Row, class Column, int KeyAxis, int ChannelAxis, class LaneElements>
    using Distribution = decltype(ck::make_static_tile_distribution(
        ck::tile_distribution_encoding<ck::sequence<>, ck::tuple<Row, Column>,
                                       ck::tuple<ck::sequence<ChannelAxis, KeyAxis, ChannelAxis>>,
                                       ck::tuple<ck::sequence<0, 0, 1>>, ck::sequence<1, 2>,
                                       LaneElements>{}));
    using ByKey = Distribution<ck::sequence<8, 4>, ck::sequence<4, 2, 2>, 1, 2, ck::sequence<1, 2>>;
    using ByChannel =
        Distribution<ck::sequence<4, 2, 4>, ck::sequence<8, 2>, 2, 1, ck::sequence<2, 1>>;

public:
    using Tiles = Blocks<T, kTileKeys, HeadDim>;
    static constexpr int kStages = kTileKeys / kStageKeys;
    static constexpr int kDirectLoads = 0;

    CK_TILE_DEVICE explicit TransposingStream(const Tiles& tiles)
        : cursor_{tiles}, first_panel_(ck::get_warp_id() * kWavePanels) {}

    static constexpr PanelIndex panel(int stage, int i) {
        const uint32_t n = stage * kStagePanels<T> + i;
        return {int(n / kChannelPanels), int(n % kChannelPanels)};
    }

    CK_TILE_DEVICE void request(int block, int stage, LdsByte*) {
        cursor_.move_to(block, stage);
#pragma unroll
        for (int i = 0; i < kWavePanels; ++i) {
            const PanelIndex at = panel(0, first_panel_ + i);
            cursor_.rows
                .template window<Two, kPanel, kTwos>(at.keys * kPanel, at.channels * kTwos, ByKey{})
                .load(held_[i]);
        }
    }

    CK_TILE_DEVICE void land(int stage, RealKeys real, LdsByte* slot) {
#pragma unroll
        for (int i = 0; i < kWavePanels; ++i) {
            if (!real.all()) {
                clear_padding(held_[i], real.of_panel(panel(stage, first_panel_ + i).keys));
            }
            ck::make_tile_window(panel_window<Two, kTwos>(slot, first_panel_ + i), ByChannel{})
                .store(transpose(held_[i]));
        }
    }

private:
    using Held = ck::static_distributed_tensor<Two, ByKey>;

    // A padded key has weight 0, but its value may be NaN.
    static CK_TILE_DEVICE void clear_padding(Held& held, uint32_t real_keys) {
        const uint32_t own = real_keys >> threadIdx.x / 2 % 8 * 4;
#pragma unroll
        for (int i = 0; i < Held::get_thread_buffer_size(); ++i) {
            held.get_thread_buffer()[i] &= __builtin_amdgcn_sbfe(own, i / 2, 1);
        }
    }

    static CK_TILE_DEVICE auto transpose(const Held& held) {
        constexpr uint32_t kLowHalves = 0x05040100, kHighHalves = 0x07060302;
        const auto& in = held.get_thread_buffer();
        ck::static_distributed_tensor<Two, ByChannel> out;
#pragma unroll
        for (int channel = 0; channel < 4; ++channel) {
#pragma unroll
            for (int key = 0; key < 4; key += 2) {
                out.get_thread_buffer()[2 * channel + key / 2] =
                    __builtin_amdgcn_perm(in[2 * key + 2 + channel / 2], in[2 * key + channel / 2],
                                          channel % 2 ? kHighHalves : kLowHalves);
            }
        }
        return out;
    }

    StageCursor<Tiles, kStageKeys> cursor_;
    int first_panel_;
    Held held_[kWavePanels];
};

template <class C>
using KeyStream = DirectStream<typename C::QkElement, kTileKeys, C::kHeadDim, C::kWaves, true>;

// fp8 V was transposed when it was quantised.
template <class C>
using ValueStream =
    std::conditional_t<C::kFp8, DirectStream<ck::fp8_t, C::kHeadDim, kTileKeys, C::kWaves, false>,
                       TransposingStream<typename C::Element, C::kHeadDim, C::kWaves>>;

} // namespace sparge::attention
