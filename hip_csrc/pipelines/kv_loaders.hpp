// The ways in which a tile of K or V gets from global memory into the stages.
//
// `request` starts a stage's global loads, and `land` finishes the stage after they have arrived.
#pragma once

#include "pipelines/lds_stage.hpp"
#include "pipelines/rows.hpp"

namespace sparge::attention {

struct PanelIndex {
    int keys;
    int channels;
};

// Cuts the [Height, Width] tiles of one head into stages, taking a tile's panels row by row.
template <class T, int Height, int Width, int Waves, bool RowsAreKeys>
class TileLoader {
public:
    using Tiles = Blocks<T, Height, Width>;
    static constexpr int kStagePanels = LdsStage<Waves>::kRowBytes / (kPanel * sizeof(T));
    static constexpr int kStages = Height / kPanel * (Width / kPanel) / kStagePanels;

    // What panel `i` of a stage holds.
    static constexpr PanelIndex panel(int stage, int i) {
        const uint32_t n = stage * kStagePanels + i;
        const int row = n / (Width / kPanel), column = n % (Width / kPanel);
        return RowsAreKeys ? PanelIndex{row, column} : PanelIndex{column, row};
    }

protected:
    static constexpr int kRowBytes = Width * sizeof(T);

    CK_TILE_DEVICE explicit TileLoader(const Tiles& tiles) : tiles_(tiles) {}

    // The tile from the stage's first element on. Stage 0 must be asked for first.
    CK_TILE_DEVICE Rows source(int block, int stage) {
        if (stage == 0) {
            return tile_ = tiles_[block];
        }
        const int start = stage * LdsStage<Waves>::kRowBytes;
        return tile_.from(start / kRowBytes * kPanel, start % kRowBytes);
    }

private:
    Tiles tiles_;
    Rows tile_;
};

// Copies tiles straight to LDS, with no registers in between.
template <class T, int Height, int Width, int Waves, bool RowsAreKeys>
class DirectLoader : public TileLoader<T, Height, Width, Waves, RowsAreKeys> {
    using Base = TileLoader<T, Height, Width, Waves, RowsAreKeys>;

    // A load's immediate offset moves both its LDS and its global address. Using it for the line
    // saves an update of M0 per load. The lanes' offsets undo it on the global side, and to keep
    // them positive the buffer starts this many bytes early.
    static constexpr int kHeadroom = (kWaveLines - 1) * kLinePitch;

public:
    static constexpr int kDirectLoads = kWaveLines;

    CK_TILE_DEVICE DirectLoader(const typename Base::Tiles& tiles, bool midway)
        : Base(tiles.starting_early(kHeadroom)), first_line_(ck::get_warp_id() * kWaveLines) {
        const int in_line = (midway ? fresh_lane() : threadIdx.x % kWaveSize) * 4;
        const int in_row = in_line % LdsStage<Waves>::kRowBytes;
#pragma unroll
        for (int i = 0; i < kWaveLines; ++i) {
            const int row =
                first_line_ + i + in_line / LdsStage<Waves>::kRowBytes * LdsStage<Waves>::kLines;
            const int source_row =
                in_row / Base::kRowBytes * kPanel + (RowsAreKeys ? key_in_row(row) : row);
            offsets_[i] =
                source_row * tiles.pitch() + in_row % Base::kRowBytes + kHeadroom - i * kLinePitch;
        }
    }

    CK_TILE_DEVICE void request(int block, int stage, LdsByte* slot) {
        const Rows rows = this->source(block, stage);
        const auto buffer = ck::make_wave_buffer_resource(rows.data, rows.extent);
        const uint32_t destination = uintptr_t(slot + first_line_ * kLinePitch);
        // With the builtin, the compiler would wait for all loads before any LDS read. Around
        // assembly it adds nothing, not even the 5 wait states that a fresh descriptor needs.
        static_assert(kWaveLines == 8);
        asm volatile("s_mov_b32 m0, %[destination]\n"
                     "s_nop 3\n"
                     "buffer_load_dword %0, %[buffer], 0 offen offset:0 * %[pitch] lds\n"
                     "buffer_load_dword %1, %[buffer], 0 offen offset:1 * %[pitch] lds\n"
                     "buffer_load_dword %2, %[buffer], 0 offen offset:2 * %[pitch] lds\n"
                     "buffer_load_dword %3, %[buffer], 0 offen offset:3 * %[pitch] lds\n"
                     "buffer_load_dword %4, %[buffer], 0 offen offset:4 * %[pitch] lds\n"
                     "buffer_load_dword %5, %[buffer], 0 offen offset:5 * %[pitch] lds\n"
                     "buffer_load_dword %6, %[buffer], 0 offen offset:6 * %[pitch] lds\n"
                     "buffer_load_dword %7, %[buffer], 0 offen offset:7 * %[pitch] lds"
                     :
                     : "v"(offsets_[0]), "v"(offsets_[1]), "v"(offsets_[2]), "v"(offsets_[3]),
                       "v"(offsets_[4]), "v"(offsets_[5]), "v"(offsets_[6]), "v"(offsets_[7]),
                       [destination] "s"(destination), [buffer] "s"(buffer), [pitch] "n"(kLinePitch)
                     : "memory");
    }

    CK_TILE_DEVICE void land(int, RealKeys, LdsByte*) const {}

private:
    int first_line_;
    int offsets_[kWaveLines];
};

// Brings 16-bit V through registers, where it is transposed: the MFMA wants a channel's keys
// side by side. Each wave moves one panel of a stage, and each lane 4 keys x 4 channels of it.
template <class T, int HeadDim, int Waves>
class TransposingLoader : public TileLoader<T, kTileKeys, HeadDim, Waves, true> {
    using Base = TileLoader<T, kTileKeys, HeadDim, Waves, true>;
    static_assert(Base::kStagePanels == Waves);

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
    static constexpr int kDirectLoads = 0;

    CK_TILE_DEVICE TransposingLoader(const typename Base::Tiles& tiles, bool /*midway*/)
        : Base(tiles), panel_(ck::get_warp_id()) {}

    CK_TILE_DEVICE void request(int block, int stage, LdsByte*) {
        const PanelIndex at = Base::panel(0, panel_);
        this->source(block, stage)
            .template window<Two, kPanel, kTwos>(at.keys * kPanel, at.channels * kTwos, ByKey{})
            .load(held_);
    }

    CK_TILE_DEVICE void land(int stage, RealKeys real, LdsByte* slot) {
        if (!real.all()) {
            clear_padding(held_, real.of_panel(Base::panel(stage, panel_).keys));
        }
        const auto window = LdsStage<Waves>::template panel_window<Two, kTwos>(slot, panel_);
        ck::make_tile_window(window, ByChannel{}).store(transpose(held_));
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

    int panel_;
    Held held_;
};

// Takes V's place in a kernel that only scores.
struct NoLoader {
    using Tiles = Blocks<char, kTileKeys, 1>;
    static constexpr int kStages = 0;
    static constexpr int kDirectLoads = 0;

    CK_TILE_DEVICE NoLoader(const Tiles&, bool /*midway*/) {}
};

template <class C>
using KeyLoader = DirectLoader<typename C::QkElement, kTileKeys, C::kHeadDim, C::kWaves, true>;

// fp8 V was transposed when it was quantised.
template <class C>
using ValueLoader =
    std::conditional_t<C::kFp8, DirectLoader<ck::fp8_t, C::kHeadDim, kTileKeys, C::kWaves, false>,
                       TransposingLoader<typename C::Element, C::kHeadDim, C::kWaves>>;

} // namespace sparge::attention
