// How slabs reach a fused workgroup on gfx942, which has the LDS to itself: a whole one at a time.
#pragma once

#include "pipelines/backward/slab_reader.hpp"

namespace sparge::attention::backward {

template <class C>
using BufferReader =
    SlabReader<C, TileStages<Team<C>, typename C::Element, true>, 4, C::kLeanest ? 1 : 2>;

// The next slab is requested during dK, which leaves registers free, and lands during dQ. So no
// barrier comes between the other four products, and a SIMD's waves take turns at the exponentials.
template <class C>
class SlabBuffer : public BufferReader<C> {
    using Reader = BufferReader<C>;
    using Copying = CopyingLoader<Team<C>, typename C::Element, true>;
    using Transposing = TransposingLoader<Team<C>>;

    static constexpr int kParts = Copying::kParts + Transposing::kParts;

public:
    // Requests slab `first`.
    CK_TILE_DEVICE SlabBuffer(const Side& side, int batch, int head, int first, LdsByte* slots)
        : Reader(slots), team_(Team<C>::own()),
          slabs_(team_ ? side.y : side.x, batch, head, side.length),
          copying_(slabs_, Team<C>::member()), transposing_(slabs_, Team<C>::member()) {
        request(first);
    }

    // Before the first slab. Whatever the slots held is done with.
    CK_TILE_DEVICE void start() {
        lds_barrier();
        land();
        lds_barrier();
        this->read_first();
    }

    // Behind each step.
    template <int Step>
    CK_TILE_DEVICE void move_data(int /*slab*/, int next_slab, RealKeys) {
        if constexpr (Step % 2 == 0 && Step / 2 + Reader::kReadAhead < Reader::kFragments) {
            this->template read<Step / 2 + Reader::kReadAhead>();
        }
        Spread<kParts, C::kLean ? C::kDX : C::kDY, C::kDX + kParts>::template at<Step>(
            [&](auto part) { request(next_slab, part); });
    }

    // All that a wave does for a slab which its block does not list.
    CK_TILE_DEVICE void request(int slab) {
        ck::static_for<0, kParts, 1>{}([&](auto part) { request(slab, part); });
    }

    // Between two barriers. `read_first` follows the second.
    CK_TILE_DEVICE void land() {
#pragma unroll
        for (int part = 0; part < Copying::kParts; ++part) {
            copying_.land(copied_, part, 0, {}, this->slot(team_));
        }
#pragma unroll
        for (int part = 0; part < Transposing::kParts; ++part) {
            transposing_.land(transposed_, part, 0, {}, this->slot(3 - team_));
        }
    }

private:
    CK_TILE_DEVICE void request(int slab, int part) {
        if (part == 0) {
            if constexpr (C::kLeanest) {
                copying_ = {slabs_, Team<C>::member()};
                transposing_ = {slabs_, Team<C>::member()};
            }
            copying_.seek(slab, 0);
            transposing_.seek(slab, 0);
        }
        part < Copying::kParts ? copying_.request(copied_, part)
                               : transposing_.request(transposed_, part - Copying::kParts);
    }

    uint32_t team_;
    typename Copying::Tiles slabs_;
    Copying copying_;
    Transposing transposing_;
    typename Copying::Held copied_;
    typename Transposing::Held transposed_;
};

} // namespace sparge::attention::backward
