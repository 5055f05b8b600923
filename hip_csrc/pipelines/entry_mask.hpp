// Which of a lane's scores a masked entry of a LUT keeps, under its element mask and the call's
// own.
#pragma once

#include "pipelines/block_iterator.hpp"
#include "pipelines/kv_pipeline.hpp"
#include "pipelines/mask.hpp"
#include "pipelines/softmax.hpp"

namespace sparge::attention {

template <class C>
class EntryMask {
    using Shape = typename C::Shape;
    static_assert(Shape::kRows == 1 && !C::kInt8);

    static constexpr bool kBoxes = C::kElementMasks == ElementMasks::boxes;

public:
    static constexpr bool kHides = true;

    // Requests the element mask of the block that the iterator last gave.
    template <class Job>
    CK_TILE_DEVICE EntryMask(const Job& job, const LutIterator<C>& iterator)
        : query_(job.query(0, fresh_thread())) {
        const BlockLut& lut = job.lut();
        if constexpr (kBoxes) {
            box_ = load_box(lut.boxes + iterator.mask_id());
        } else {
            bitmask_ =
                load_bitmask_row<C::kBlockM, C::kBlockN>(lut.bitmasks, iterator.mask_id(), query_);
        }
    }

    // The work that goes behind a step of Q K^T, so that all is ready for step `End`.
    template <int Step, int End>
    CK_TILE_DEVICE void behind(const RowMask<C>& mask, const TileCursor& tile,
                               OnlineSoftmax<C>& softmax) {
        constexpr int kPanelNumber = Step - (End - C::kKeyPanels);
        if constexpr (kPanelNumber == -1) {
            own_ = Shape::first_column(fresh_thread());
            const Span keys =
                kBoxes ? mask.window(query_) & span_of(box_, query_) : mask.window(query_);
            const int start = tile.block * C::kBlockN + own_;
            span_ = {keys.first - start, keys.end - start};
        } else if constexpr (0 <= kPanelNumber && kPanelNumber < C::kKeyPanels) {
            uint32_t shown = tile.real.of_panel(kPanelNumber);
            if constexpr (!kBoxes) {
                shown &= bitmask_[kPanelNumber];
            }
            shown = shown >> own_ & span_.template bits<kPerLane>(kPanelNumber * kPanel);
            seen_[kPanelNumber / 2] |= shown << kPanelNumber % 2 * kPerLane;
            settle(seen_[kPanelNumber / 2]);
            if constexpr (kPanelNumber == C::kKeyPanels - 1) {
                softmax.note_keys(0, (seen_[0] | seen_[kWords - 1]) != 0);
            }
        }
    }

    // Makes those of elements Begin .. End - 1 that are hidden -inf, whatever they were.
    template <int Begin, int End>
    CK_TILE_DEVICE void hide(Panel<float, Shape> (&panels)[C::kKeyPanels]) const {
#pragma unroll
        for (int element = Begin; element < End; ++element) {
            auto& panel = panels[element / kPerLane];
            const int i = element % kPerLane;
            panel.set(i, select_by_bit(seen_[element / 32], element % 32, panel[i], -INFINITY));
        }
    }

private:
    static constexpr int kWords = C::kKeyPanels / 2;

    int query_;
    Box box_;
    Words<C::kKeyPanels> bitmask_;
    int own_;                    // the lane's first column in a panel
    Span span_;                  // counted from there
    uint32_t seen_[kWords] = {}; // a bit for each element
};

// For an entry that has no element mask.
struct NoEntryMask {
    static constexpr bool kHides = false;

    template <class Job, class Iterator>
    CK_TILE_DEVICE NoEntryMask(const Job&, const Iterator&) {}

    template <int Step, int End, class... Parts>
    CK_TILE_DEVICE void behind(Parts&...) const {}

    template <int Begin, int End, class Panels>
    CK_TILE_DEVICE void hide(Panels&) const {}
};

} // namespace sparge::attention
