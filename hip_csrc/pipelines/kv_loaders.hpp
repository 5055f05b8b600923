// The ways in which a tile of K or V gets from global memory into the stages.
//
// `request` starts one of a stage's loads. Once all have arrived, `land` writes one part to LDS. A
// direct loader's requests write there themselves, and `mend` follows their arrival.
#pragma once

#include "pipelines/image_landing.hpp"
#include "pipelines/tile_stages.hpp"

namespace sparge::attention {

// Copies rows as they are. Neighbouring lanes take neighbouring pieces of 16 bytes.
template <class C, class T, bool RowsAreKeys, int MinStages = 1>
class CopyLanding : public TileStages<C, T, RowsAreKeys, MinStages> {
    using Base = TileStages<C, T, RowsAreKeys, MinStages>;
    using Layout = typename Base::Layout;

    static constexpr uint32_t kStrips = Layout::template kStrips<T>;
    static constexpr uint32_t kRowPieces =
        (RowsAreKeys ? Base::kChannelSpan : Base::kKeySpan) * kStrips;
    static constexpr uint32_t kPieces = Base::kStagePanels * kPanel * kStrips;
    static constexpr uint32_t kThreads = ck::min<uint32_t>(C::kWaves * kWaveSize, kPieces);

public:
    static constexpr int kParts = kPieces / kThreads;
    static constexpr int kWords = 4; // of a load

    struct Held {
        Words<kWords> parts[kParts];
    };

    CK_TILE_DEVICE explicit CopyLanding(uint32_t thread)
        : destination_(destination(thread % kThreads)) {}

    static CK_TILE_DEVICE StagePlace source(uint32_t thread, int part) {
        const uint32_t piece = part * kThreads + thread % kThreads, row = piece / kRowPieces;
        return {row / kPanel * kPanel + C::Shape::column_in_row(row % kPanel),
                piece % kRowPieces * Layout::kPiece};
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
};

// Copies 16-bit K so that wave w loads only from slab `w % kStageSlabs` of a stage. Each of its
// loads takes 8 keys x 64 channels.
template <class C, int MinStages = 1>
class SlabLanding : public TileStages<C, typename C::Element, true, MinStages> {
    using T = typename C::Element;
    using Base = TileStages<C, T, true, MinStages>;
    using Layout = typename Base::Layout;
    static_assert(C::kWaves == 4 && C::Shape::kRows == 1);

    static constexpr uint32_t kStrips = Layout::template kStrips<T>;
    static constexpr bool kPartsAreKeys = Base::kStageSlabs == C::kWaves;

public:
    static constexpr int kParts = Base::kStagePanels / 2;
    static constexpr int kWords = 4;

    struct Held {
        Words<kWords> parts[kParts];
    };

    CK_TILE_DEVICE explicit SlabLanding(uint32_t thread) : destination_(destination(thread, 0)) {}

    static constexpr StagePlace source(uint32_t thread, int part) {
        const uint32_t wave = thread / kWaveSize;
        const uint32_t half = kPartsAreKeys ? part : wave / Base::kStageSlabs;
        return {wave % Base::kStageSlabs * kSlabKeys + half * 8 + thread % kWaveSize / 8,
                ((kPartsAreKeys ? 0 : part) * 8 + thread % 8) * Layout::kPiece};
    }

    CK_TILE_DEVICE void land(Held& held, int part, int /*stage*/, RealKeys, LdsByte* slot) const {
        lds_words<4>(slot + destination_ + (destination(0, part) - destination(0, 0))) =
            held.parts[part];
    }

private:
    static constexpr int destination(uint32_t thread, int part) {
        const auto [key, byte] = source(thread, part);
        const uint32_t piece = byte / Layout::kPiece;
        return Layout::template offset<T>(key / kPanel * Base::kChannelSpan + piece / kStrips,
                                          C::Shape::row_of_column(key % kPanel), piece % kStrips);
    }

    int destination_;
};

// Transposes 16-bit V, since the MFMA wants a channel's keys side by side. Each wave moves one
// panel of a stage, and each lane 4 keys x 4 channels of it. `BySlabs`, a wave moves one slab of
// two panels instead: the slab that it loads of K under SlabLanding.
template <class C, bool BySlabs = false>
class TransposeLanding : public TileStages<ValueSide<C>, typename C::Element, true> {
    using T = typename C::Element;
    using Base = TileStages<ValueSide<C>, T, true>;

public:
    static constexpr int kParts = 4; // a key to each request, and a channel to each landing
    static constexpr int kWords = 2;

    struct Held {
        Words<kWords> parts[kParts];
    };

    CK_TILE_DEVICE explicit TransposeLanding(uint32_t thread) {
        const uint32_t row = C::Shape::row_of_column(first_channel(thread));
        const uint32_t key = first_key(thread);
        destination_ =
            Base::Layout::template offset<T>(own_panel(thread), row, key / 8) + key % 8 * sizeof(T);
    }

    static CK_TILE_DEVICE StagePlace source(uint32_t thread, int part) {
        const uint32_t panel = own_panel(thread);
        const uint32_t channel = panel % Base::kChannelSpan * kPanel + first_channel(thread);
        return {panel / Base::kChannelSpan * kPanel + first_key(thread) + part,
                channel * uint32_t{sizeof(T)}};
    }

    CK_TILE_DEVICE void land(Held& held, int part, int stage, RealKeys real, LdsByte* slot) const {
        if (C::kMasked && part == 0 && is_set(real.any_padding)) [[unlikely]] {
            clear_padding(held, stage, real);
        }
        const auto two_keys = [&](int key) {
            return zip_halves(held.parts[key][part / 2], held.parts[key + 1][part / 2], part % 2);
        };
        lds_words<2>(slot + destination_ + part * Base::Layout::kPiece) = {two_keys(0),
                                                                           two_keys(2)};
    }

private:
    static CK_TILE_DEVICE uint32_t own_panel(uint32_t thread) {
        const uint32_t wave = thread / kWaveSize;
        return (BySlabs ? wave / 2 * 2 + thread / 8 % 2 : wave) % Base::kStagePanels;
    }

    // 16 neighbouring lanes take 8 groups of keys in 2 runs, whose rows are on different banks.
    static CK_TILE_DEVICE uint32_t first_key(uint32_t thread) {
        return BySlabs ? thread / kWaveSize % 2 * kSlabKeys + thread / 2 % 4 * 4
                       : thread / 2 % 8 * 4;
    }
    static CK_TILE_DEVICE uint32_t first_channel(uint32_t thread) {
        constexpr uint32_t kRun = C::Shape::kRun;
        const uint32_t rest = thread % kWaveSize / 16 * 4;
        return thread % 2 * kRun + rest % kRun + rest / kRun * 2 * kRun;
    }

    // A padded key has weight 0, but its value may be NaN.
    static CK_TILE_DEVICE void clear_padding(Held& held, int stage, RealKeys real) {
        const uint32_t thread = fresh_thread();
        const uint32_t panel = stage * Base::kStagePanels + own_panel(thread);
        const uint32_t own =
            real.of_panel(panel / ValueSide<C>::kChannelPanels) >> first_key(thread);
#pragma unroll
        for (int key = 0; key < kParts; ++key) {
            held.parts[key] &= __builtin_amdgcn_sbfe(own, key, 1);
        }
    }

    int destination_;
};

// The byte offsets of a thread's loads, from the first row of its stage or, `InSlab`, of its slab.
template <class Landing, int ElementBytes = sizeof(typename Landing::Element), bool InSlab = false>
class PartOffsets {
public:
    CK_TILE_DEVICE PartOffsets(uint32_t thread, int pitch) {
#pragma unroll
        for (int part = 0; part < Landing::kParts; ++part) {
            offsets_[part] = of(thread, part, pitch);
        }
    }

    CK_TILE_DEVICE int get(int part, int pitch) {
        if constexpr (kRecomputes<typename Landing::Config>) {
            asm volatile("" : "+v"(offsets_[0])); // so that the sums are not kept
            return offsets_[0] + (of(0, part, pitch) - of(0, 0, pitch));
        }
        return offsets_[part];
    }

private:
    static constexpr uint32_t kWidening = sizeof(typename Landing::Element) / ElementBytes;

    static CK_TILE_DEVICE int of(uint32_t thread, int part, int pitch) {
        const StagePlace place = Landing::source(thread, part);
        return int(InSlab ? place.row % kSlabKeys : place.row) * pitch + place.byte / kWidening;
    }

    int offsets_[Landing::kParts];
};

// Loads the tiles of one head, whose rows follow each other. `Landing` is one of the above.
template <class Landing>
class TileLoader : public Landing {
public:
    static constexpr bool kDirect = Landing::kRowImage;

    CK_TILE_DEVICE TileLoader(const typename Landing::Tiles& tiles, uint32_t thread)
        : Landing(thread), tiles_(tiles), offsets_(thread, tiles.pitch()) {}

    // Before the stage's first request. Stage 0 must come first.
    CK_TILE_DEVICE void seek(int block, int stage) {
        if (stage == 0) {
            source_ = tile_ = tiles_[block];
            return;
        }
        const StagePlace start = Landing::start_of(stage);
        source_ = tile_.from(start.row, start.byte);
    }

    CK_TILE_DEVICE void request(typename Landing::Held& held, int part) {
        held.parts[part] =
            source_.template load<Landing::kWords>(offsets_.get(part, tiles_.pitch()));
    }

    CK_TILE_DEVICE void request(int part, LdsByte* slot) {
        source_.load_to_lds(offsets_.get(part, tiles_.pitch()), this->chunk(part, slot));
    }

private:
    typename Landing::Tiles tiles_;
    Rows tile_;
    Rows source_;
    PartOffsets<Landing> offsets_;
};

template <class C, class T, bool RowsAreKeys, int MinStages = 1>
using CopyingLoader = TileLoader<CopyLanding<C, T, RowsAreKeys, MinStages>>;

template <class C>
using TransposingLoader = TileLoader<TransposeLanding<C>>;

// Takes V's place in a kernel that only scores.
struct NoLoader {
    using Tiles = Blocks<char, 1, 1>;
    static constexpr int kStages = 0, kStageSteps = 0, kLdsBytes = 0;
    static constexpr bool kRowImage = false;
    struct Held {};

    NoLoader() = default;
    CK_TILE_DEVICE NoLoader(const Tiles&, uint32_t /*thread*/) {}
};

// fp8 V was transposed when it was quantised.
template <class C>
using ValueLoader = std::conditional_t<
    C::kFp8, CopyingLoader<C, ck::fp8_t, false>,
    std::conditional_t<kGfx950, TileLoader<ImageLanding<C, typename C::Element, true>>,
                       TransposingLoader<C>>>;

// What goes with those values. CopyLanding does not divide 192 channels among the lanes.
template <class C, class Values, int MinStages = Values::kStages ? 1 : 2>
using KeyLoader = TileLoader<
    std::conditional_t<Values::kRowImage, ImageLanding<C, typename C::QkElement, false>,
                       std::conditional_t<(C::kHeadDim > 128), SlabLanding<C, MinStages>,
                                          CopyLanding<C, typename C::QkElement, true, MinStages>>>>;

} // namespace sparge::attention
