// How slabs reach the MFMAs: the loads and LDS accesses that go between a slab's steps.
#pragma once

#include "pipelines/backward/config.hpp"
#include "pipelines/kv_loaders.hpp"

namespace sparge::attention::backward {

// A slab passes through LDS as x, y, y transposed (only for dV) and x transposed, each in one or
// two stages. A phase is the time between two barriers. During it, the next phase's data goes from
// registers to LDS, and then that of a later one is requested, even if it is of the next slab.
//
// A phase has one stage, except that a fused tile's waves form two teams, which move x and y at
// once. Its two long phases let a SIMD's waves take turns at the exponentials.
template <class C>
class SlabPipeline {
    static constexpr int kTeams = C::kFused ? 2 : 1;

    struct Team : C {
        static constexpr int kWaves = C::kWaves / kTeams;
    };

    using Layout = LdsStage<typename C::Shape>;
    using Copying = CopyingLoader<Team, typename C::Element, true>;
    using Transposing = TransposingLoader<Team>;

    static constexpr int kEach = Copying::kStages; // stages of an operand
    static constexpr int kStages = (C::kByKey ? 4 : 3) * kEach;
    static constexpr int kSlots = 2 * kTeams + kStages % 2;
    static constexpr int kPhases = kStages / kTeams;
    static constexpr int kCopies = 2 * kEach / kTeams; // the phases that do not transpose
    static constexpr int kPhaseSteps = C::kSteps / kPhases;
    static constexpr int kInFlight = C::kLean || C::kFused ? 1 : 2; // phases
    static constexpr int kReadAhead =
        C::kLean && (!C::kFused || C::kCapped) ? 1 : 2; // fragments, of two steps each
    static constexpr int kFragments = C::kSteps / 2;

public:
    static constexpr int kLdsBytes = kSlots * Copying::kLdsBytes;

    // Requests the first phases of slab `first`.
    CK_TILE_DEVICE SlabPipeline(const Side& side, int batch, int head, int first, uint32_t wave,
                                LdsByte* slots)
        : SlabPipeline({team_of(wave) ? side.y : side.x, batch, head, side.length},
                       {side.y, batch, head, side.length}, team_of(wave), slots) {
        ck::static_for<0, kInFlight + 1, 1>{}([&](auto phase) {
            ck::static_for<0, parts_of(phase), 1>{}(
                [&](auto part) { request<phase, part>(first); });
        });
    }

    // Before the first slab. Whatever the slots held is done with.
    CK_TILE_DEVICE void start() {
        lds_barrier();
        land_all<0>();
        if constexpr (C::kFused) {
            land_transposed();
        }
        lds_barrier();
        if constexpr (!C::kFused) {
            read_first();
        }
    }

    // dQ comes between a fused tile's slabs, so each starts with this, and ends without a barrier.
    CK_TILE_DEVICE void read_first() {
        ck::static_for<0, kReadAhead, 1>{}([&](auto fragment) { read<fragment>(); });
    }

    // During a fused tile's dQ, for the next slab.
    CK_TILE_DEVICE void land_transposed() { land_all<1>(); }

    template <int Step>
    CK_TILE_DEVICE Words<4> fragment() const {
        return fragments_[Step / 2];
    }

    // Behind each step, even in a wave that skips the products. `real` is of this slab.
    template <int Step, bool Multiplies = true>
    CK_TILE_DEVICE void move_data(int slab, int next_slab, RealKeys real) {
        constexpr int kPhase = Step / kPhaseSteps, kWithin = Step % kPhaseSteps;
        constexpr int kLanding = (kPhase + 1) % kPhases, kRequested = kPhase + 1 + kInFlight;
        constexpr int kBarrier = kPhaseSteps - 2 * kReadAhead;
        constexpr int kLanded = ck::min(kBarrier / 2, 8);
        constexpr bool kEnds = C::kFused && Step + 2 * kReadAhead >= C::kSteps;
        if constexpr (kWithin == kBarrier && !kEnds) {
            lds_barrier();
        }
        if constexpr (Step % 2 == 0 && Multiplies && !kEnds) {
            read<(Step / 2 + kReadAhead) % kFragments>();
        }
        if constexpr (!C::kFused || kLanding == 0) {
            Spread<parts_of(kLanding), 0, kLanded>::template at<kWithin>(
                [&](auto part) { land<kLanding, part>(real); });
        }
        Spread<parts_of(kRequested), kLanded, 2 * kLanded>::template at<kWithin>([&](auto part) {
            request<kRequested % kPhases, part>(kRequested < kPhases ? slab : next_slab);
        });
    }

private:
    using Slabs = typename Copying::Tiles;

    CK_TILE_DEVICE SlabPipeline(const Slabs& x, const Slabs& y, uint32_t team, LdsByte* slots)
        : team_(team), slots_(slots), slabs_{x, y}, copying_{{x, member()}, {y, member()}},
          transposing_{{x, member()}, {y, member()}} {}

    static constexpr uint32_t team_of(uint32_t wave) { return wave / Team::kWaves % kTeams; }
    static CK_TILE_DEVICE uint32_t member() { return fresh_thread() % (Team::kWaves * kWaveSize); }

    static constexpr int operand_of(int phase) {
        return (phase < kCopies ? phase : kPhases - 1 - phase) / kEach;
    }

    static constexpr int parts_of(int phase) {
        return phase % kPhases < kCopies ? Copying::kParts : Transposing::kParts;
    }

    template <int Phase, int Part>
    CK_TILE_DEVICE void request(int slab) {
        with_loader<Phase>([&](auto& loader, auto& held, int) {
            if constexpr (Part == 0 && C::kLean && C::kCapped) { // no register keeps its offsets
                loader = {slabs_[operand_of(Phase)], member()};
                loader.seek(slab, 0);
            }
            if constexpr (Part == 0) {
                loader.seek(slab, Phase % kEach);
            }
            loader.request(held, Part);
        });
    }

    template <int Phase, int Part>
    CK_TILE_DEVICE void land(RealKeys real) {
        with_loader<Phase>([&](auto& loader, auto& held, int stage) {
            loader.land(held, Part, Phase % kEach, real, slot(stage));
        });
    }

    template <int Phase>
    CK_TILE_DEVICE void land_all() {
        ck::static_for<0, parts_of(Phase), 1>{}([&](auto part) { land<Phase, part>({}); });
    }

    template <int Phase, class Use>
    CK_TILE_DEVICE void with_loader(Use use) {
        if constexpr (Phase < kCopies) {
            use(copying_[operand_of(Phase)], copied_[Phase], Phase + team_);
        } else {
            use(transposing_[operand_of(Phase)], transposed_[Phase - kCopies],
                (Phase + 1) * kTeams - 1 - team_);
        }
    }

    template <int Fragment>
    CK_TILE_DEVICE void read() {
        constexpr int kInStage = Copying::kStageSteps / 2;
        fragments_[Fragment] = lds_words<4>(slot(Fragment / kInStage) + Layout::lane_offset() +
                                            Layout::fragment_offset(Fragment % kInStage));
    }

    CK_TILE_DEVICE LdsByte* slot(uint32_t stage) const {
        return slots_ + stage % kSlots * Copying::kLdsBytes;
    }

    uint32_t team_;
    LdsByte* slots_;
    Slabs slabs_[2]; // x and y; a team uses only the first, for whichever is its own
    Copying copying_[2];
    Transposing transposing_[2];
    // Only a few of each are live at a time.
    typename Copying::Held copied_[kCopies];
    typename Transposing::Held transposed_[kPhases - kCopies];
    Words<4> fragments_[kFragments];
};

} // namespace sparge::attention::backward
