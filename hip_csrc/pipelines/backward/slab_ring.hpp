// How slabs reach a workgroup on gfx942 that shares its compute unit: a stage to each barrier.
#pragma once

#include "pipelines/backward/slab_reader.hpp"

namespace sparge::attention::backward {

template <class C>
struct RingShape {
    using Stages = TileStages<C, typename C::Element, true>;

    static constexpr int kStages = C::kSteps / Stages::kStageSteps;

    using Reader = SlabReader<C, Stages, 2 + kStages % 2, C::kLean ? 1 : 2>;
};

// While a stage is multiplied, the next goes from registers to LDS, and then a later one is
// requested, even if it is of the next slab.
template <class C>
class SlabRing : public RingShape<C>::Reader {
    using Reader = typename RingShape<C>::Reader;
    using Copying = CopyingLoader<C, typename C::Element, true>;
    using Transposing = TransposingLoader<C>;
    using Slabs = typename Copying::Tiles;

    static constexpr int kStages = RingShape<C>::kStages;
    static constexpr int kEach = Copying::kStages;     // of an operand
    static constexpr int kCopies = 2 * kEach;          // the stages that are not transposed
    static constexpr int kInFlight = C::kLean ? 1 : 2; // stages

public:
    // Requests the first stages of slab `first`.
    CK_TILE_DEVICE SlabRing(const Side& side, int batch, int head, int first, LdsByte* slots)
        : Reader(slots),
          slabs_{{side.x, batch, head, side.length}, {side.y, batch, head, side.length}},
          copying_{{slabs_[0], fresh_thread()}, {slabs_[1], fresh_thread()}},
          transposing_{{slabs_[0], fresh_thread()}, {slabs_[1], fresh_thread()}} {
        ck::static_for<0, kInFlight + 1, 1>{}([&](auto stage) {
            ck::static_for<0, parts_of(stage), 1>{}(
                [&](auto part) { request<stage, part>(first); });
        });
    }

    // Before the first slab. Whatever the slots held is done with.
    CK_TILE_DEVICE void start() {
        lds_barrier();
        ck::static_for<0, Copying::kParts, 1>{}([&](auto part) { land<0, part>({}); });
        lds_barrier();
        this->read_first();
    }

    // Behind each step. `real` is of this slab.
    template <int Step>
    CK_TILE_DEVICE void move_data(int slab, int next_slab, RealKeys real) {
        constexpr int kWithin = Step % Copying::kStageSteps;
        constexpr int kLanding = Step / Copying::kStageSteps + 1, kRequested = kLanding + kInFlight;
        constexpr int kBarrier = Copying::kStageSteps - 2 * Reader::kReadAhead;
        if constexpr (kWithin == kBarrier) {
            lds_barrier();
        }
        if constexpr (Step % 2 == 0) {
            this->template read<(Step / 2 + Reader::kReadAhead) % Reader::kFragments>();
        }
        Spread<parts_of(kLanding), 0, kBarrier / 2>::template at<kWithin>(
            [&](auto part) { land<kLanding % kStages, part>(real); });
        Spread<parts_of(kRequested), kBarrier / 2, kBarrier>::template at<kWithin>([&](auto part) {
            request<kRequested % kStages, part>(kRequested < kStages ? slab : next_slab);
        });
    }

private:
    // 0 for x and 1 for y.
    static constexpr int operand_of(int stage) {
        return (stage < kCopies ? stage : kStages - 1 - stage) / kEach;
    }

    static constexpr int parts_of(int stage) {
        return stage % kStages < kCopies ? Copying::kParts : Transposing::kParts;
    }

    template <int Stage, int Part>
    CK_TILE_DEVICE void request(int slab) {
        with_loader<Stage>([&](auto& loader, auto& held) {
            if constexpr (Part == 0 && C::kLeanest) {
                loader = {slabs_[operand_of(Stage)], fresh_thread()};
                loader.seek(slab, 0);
            }
            if constexpr (Part == 0) {
                loader.seek(slab, Stage % kEach);
            }
            loader.request(held, Part);
        });
    }

    template <int Stage, int Part>
    CK_TILE_DEVICE void land(RealKeys real) {
        with_loader<Stage>([&](auto& loader, auto& held) {
            loader.land(held, Part, Stage % kEach, real, this->slot(Stage));
        });
    }

    template <int Stage, class Use>
    CK_TILE_DEVICE void with_loader(Use use) {
        if constexpr (Stage < kCopies) {
            use(copying_[operand_of(Stage)], copied_[Stage]);
        } else {
            use(transposing_[operand_of(Stage)], transposed_[Stage - kCopies]);
        }
    }

    Slabs slabs_[2];
    Copying copying_[2];
    Transposing transposing_[2];
    // Only a few of each are live at a time.
    typename Copying::Held copied_[kCopies];
    typename Transposing::Held transposed_[kStages - kCopies];
};

} // namespace sparge::attention::backward
