// How slabs reach a workgroup on gfx950: straight to LDS, and a whole one at a time. One image of x
// and one of y serve all products, since a read can transpose.
#pragma once

#include "pipelines/backward/config.hpp"
#include "pipelines/kv_loaders.hpp"

namespace sparge::attention::backward {

// While a slab is multiplied, the next arrives in the other of two slots. A slot has x and y side
// by side, as one image, and then the terms of a slab of queries.
template <class C>
class SlabImages {
    using T = typename C::Element;
    using Loader = TileLoader<ImageLanding<Team<C>, T, true, 1>>;
    using Image = typename Loader::Image;

    static constexpr int kImageBytes = Loader::kLdsBytes;
    static constexpr int kTermBytes = C::kByKey ? kSlab * sizeof(float) : 0; // of either kind
    static constexpr int kSlotBytes = 2 * kImageBytes + 2 * kTermBytes;
    static constexpr int kFragments = C::kSteps / 2;
    static constexpr int kReadAhead = 2;

public:
    static constexpr int kLdsBytes = 2 * kSlotBytes;

    // Requests slab `first`.
    CK_TILE_DEVICE SlabImages(const Side& side, int batch, int head, int first, LdsByte* slots)
        : team_(Team<C>::own()),
          loader_({team_ ? side.y : side.x, batch, head, side.length}, Team<C>::member()),
          slots_(slots) {
        lds_barrier(); // whatever the slots held is done with
        request(first);
    }

    // Before the first slab.
    CK_TILE_DEVICE void start() {
        land();
        lds_barrier();
        read_first();
    }

    template <int Step>
    CK_TILE_DEVICE Words<4> fragment() const {
        return fragments_[Step / 2];
    }

    // Behind each step. `real` is of this slab. A fused kernel's slab lands during dQ.
    template <int Step>
    CK_TILE_DEVICE void move_data(int /*slab*/, int next_slab, RealKeys real) {
        if constexpr (Step % 2 == 0) {
            constexpr int kAhead = Step / 2 + kReadAhead;
            if constexpr (C::kMasked && kAhead == C::kDX / 2) {
                clear_padding(real);
            }
            if constexpr (!C::kFused && kAhead == kFragments) {
                land();
                lds_barrier();
            }
            if constexpr (!C::kFused || kAhead < kFragments) {
                read<kAhead % kFragments>();
            }
        }
        Spread<Loader::kParts, 4, C::kDWeights + 2>::template at<Step>(
            [&](auto part) { request(next_slab, part); });
    }

    // All that a wave does for a slab which its block does not list.
    CK_TILE_DEVICE void request(int slab) {
        ck::static_for<0, Loader::kParts, 1>{}([&](auto part) { request(slab, part); });
    }

    // Those of the slab that is requested. They arrive as all the shifts, and then all the deltas.
    CK_TILE_DEVICE void request_terms(const TermSlabs& terms, int slab) const {
        if (!is_set(wave_)) [[unlikely]] {
            const uint32_t thread = fresh_thread();
            terms[slab].template load_to_lds<1>(thread % kSlab * sizeof(Terms) +
                                                    thread / kSlab * sizeof(float),
                                                empty_slot() + 2 * kImageBytes);
        }
    }

    // The shifts (0) or the deltas (1) of four cells from `first` on.
    CK_TILE_DEVICE ck::fp32x4_t read_terms(int which, int first) const {
        const int offset = 2 * kImageBytes + which * kTermBytes + first * sizeof(float);
        return ck::bit_cast<ck::fp32x4_t>(Words<4>{lds_words<4>(slots_ + terms_ + offset)});
    }

    // Once this wave has begun its last read of a slab. A barrier and `read_first` follow.
    CK_TILE_DEVICE void land() {
        keep_order();
        const int move = kSlotBytes - 2 * full_;
        full_ += move;
        const auto follow = [&](int& offset) {
            offset += move;
            asm volatile("" : "+v"(offset)); // so that only the sum is kept
        };
        follow(plain_);
        follow(transposed_);
        if constexpr (C::kByKey) {
            follow(terms_);
        }
        ck::s_waitcnt<0>();
    }

    CK_TILE_DEVICE void read_first() {
        ck::static_for<0, kReadAhead, 1>{}([&](auto fragment) { read<fragment>(); });
    }

private:
    CK_TILE_DEVICE LdsByte* empty_slot() const { return slots_ + (kSlotBytes - full_); }

    CK_TILE_DEVICE void request(int slab, int part) {
        if (part == 0) {
            loader_.seek(slab, 0);
        }
        loader_.request(part, empty_slot() + team_ * kImageBytes);
    }

    template <int Fragment>
    CK_TILE_DEVICE void read() {
        constexpr int kStep = 2 * Fragment;
        constexpr bool kOfY = kStep >= C::kDWeights && kStep < C::kDX;
        constexpr int kChannel = kOfY * C::kHeadDim + C::panel_of(kStep) * kPanel;
        constexpr int kHalf = C::turn_of(kStep) / 2;
        fragments_[Fragment] =
            kStep < C::kDY ? Image::template read<T>(slots_, 0, kChannel, kHalf, plain_)
                           : Image::read_transposed(slots_, 0, kChannel, kHalf, transposed_);
    }

    // A padded key's dS is 0, but the key may be NaN. All waves find the same padding, since a tile
    // of queries lies in one block.
    CK_TILE_DEVICE void clear_padding(RealKeys real) {
        if (is_set(real.any_padding)) [[unlikely]] {
            lds_barrier();
            if (team_ == 0) {
                loader_.mend(0, real, slots_ + full_);
            }
            lds_barrier();
        }
    }

    uint32_t wave_ = ck::get_warp_id(), team_;
    Loader loader_;
    LdsByte* slots_;
    int full_ = kSlotBytes; // the offset of the slot that is read
    // This lane's offsets for its three kinds of read, in that slot.
    int plain_ = full_ + Image::template lane_offset<T>(fresh_thread());
    int transposed_ = full_ + Image::transposed_lane_offset(fresh_thread());
    int terms_ = full_ + C::Shape::first_column(fresh_thread()) * sizeof(float);
    Words<4> fragments_[kFragments]; // only a few are live at a time
};

} // namespace sparge::attention::backward
