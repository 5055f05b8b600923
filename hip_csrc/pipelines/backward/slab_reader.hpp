// On gfx942 a slab passes through LDS as x, y, y transposed (only for dV) and x transposed, each in
// one or two stages. This reads the MFMAs' operands from them, in fragments that last two steps.
#pragma once

#include "pipelines/backward/config.hpp"
#include "pipelines/kv_loaders.hpp"

namespace sparge::attention::backward {

// The stages take turns in `Slots` places.
template <class C, class Stages, int Slots, int ReadAhead>
class SlabReader {
public:
    static constexpr int kLdsBytes = Slots * Stages::kLdsBytes;

    template <int Step>
    CK_TILE_DEVICE Words<4> fragment() const {
        return fragments_[Step / 2];
    }

    CK_TILE_DEVICE void read_first() {
        ck::static_for<0, ReadAhead, 1>{}([&](auto fragment) { read<fragment>(); });
    }

protected:
    static constexpr int kReadAhead = ReadAhead;
    static constexpr int kFragments = C::kSteps / 2;

    CK_TILE_DEVICE explicit SlabReader(LdsByte* slots) : slots_(slots) {}

    template <int Fragment>
    CK_TILE_DEVICE void read() {
        using Layout = typename Stages::Layout;
        constexpr int kInStage = Stages::kStageSteps / 2;
        fragments_[Fragment] = lds_words<4>(slot(Fragment / kInStage) + Layout::lane_offset() +
                                            Layout::fragment_offset(Fragment % kInStage));
    }

    CK_TILE_DEVICE LdsByte* slot(uint32_t stage) const {
        return slots_ + stage % Slots * Stages::kLdsBytes;
    }

private:
    LdsByte* slots_;
    Words<4> fragments_[kFragments]; // only a few are live at a time
};

} // namespace sparge::attention::backward
