// Which cells of a masked slab a lane's own token sees.
#pragma once

#include "pipelines/backward/config.hpp"
#include "pipelines/element_mask.hpp"

namespace sparge::attention::backward {

template <class C>
class SlabMask {
    using Shape = typename C::Shape;

public:
    // The bitmask is only requested here. `real` says whether the own token is.
    CK_TILE_DEVICE void prepare(const BackwardArgs& args, int slab, int id, int own, bool real,
                                RealKeys others) {
        const uint32_t first = slab * kSlab, column = Shape::first_column(fresh_thread());
        Span span = Span{0, real ? args.other.length : 0} &
                    Span{own + args.min_offset, own + args.max_offset + 1};
        if (id >= 0 && args.lut.boxes) {
            span = span & span_of(load_box(args.lut.boxes + id), own);
        }
        seen_ = span.bits<kPerLane>(first + column) & others.of_panel(0) >> column;

        const bool has_bitmask = id >= 0 && args.lut.bitmasks;
        const int pitch = uint32_t(args.other.block) / 8, bytes = args.own.block * pitch;
        const Rows bitmask{(char*)args.lut.bitmasks + int64_t{ck::max(id, 0)} * bytes, pitch,
                           scalar(has_bitmask ? bytes : 0)};
        word_ = bitmask.load<1>((own & args.own.block - 1) * pitch +
                                (first & args.other.block - 1) / 8)[0];
        without_bitmask_ = has_bitmask ? 0 : ~0u;
    }

    // Before the first `clear_hidden`.
    CK_TILE_DEVICE void expand() {
        seen_ &= (word_ | without_bitmask_) >> Shape::first_column(fresh_thread());
        seen_ |= seen_ >> 1 << 16;
    }

    // Clears bits rather than multiplies, since a hidden cell may hold anything.
    CK_TILE_DEVICE void clear_hidden(PackedPanel<typename C::Element>& cells, Cells which) const {
        constexpr uint32_t kSignsOfHalves = 0x09090808;
#pragma unroll
        for (int pair = which.begin / 2; pair < which.end / 2; ++pair) {
            const uint32_t signs = seen_ << (15 - 2 * pair);
            settle(cells.words[pair] &= __builtin_amdgcn_perm(signs, signs, kSignsOfHalves));
        }
    }

private:
    uint32_t seen_; // once expanded, its upper half starts at the second cell
    uint32_t word_;
    uint32_t without_bitmask_;
};

} // namespace sparge::attention::backward
