// Places work between the MFMAs. A wave issues in order, and seven vector instructions, or an
// exponential and three, fit behind an MFMA for free. The compiler's scheduler finds no such order.
#pragma once

#include "pipelines/wave_shape.hpp"

namespace sparge::attention {

// `Count` pieces of work, in order, spread evenly over steps Begin .. End - 1.
template <int Count, int Begin, int End>
struct Spread {
    static constexpr int done_before(int step) {
        const int steps = End - Begin;
        return step <= Begin ? 0
               : step >= End ? Count
                             : ((step - Begin) * Count + steps - 1) / steps;
    }

    template <int Step, class Work>
    static CK_TILE_DEVICE void at(Work work) {
        if constexpr (done_before(Step) < done_before(Step + 1)) {
            ck::static_for<done_before(Step), done_before(Step + 1), 1>{}(work);
        }
    }
};

// Nothing is scheduled across this.
CK_TILE_DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

// The SIMD's other wave goes first during a stretch without MFMAs, or its own could not issue.
template <class Work>
CK_TILE_DEVICE void giving_way(Work work) {
    keep_order();
    __builtin_amdgcn_s_setprio(0);
    work();
    keep_order();
    __builtin_amdgcn_s_setprio(1);
}

// The value is computed by here, and not later in the branch that uses it.
template <class T>
CK_TILE_DEVICE void settle(T value) {
    asm volatile("" : : "v"(value));
}

// A condition that is the same in all lanes, as one comparison here. Were it evaluated earlier, it
// would be kept as a mask of lanes, and be turned back with vector instructions.
CK_TILE_DEVICE bool is_set(int32_t flag) {
    if (__builtin_constant_p(flag)) {
        return flag != 0;
    }
    flag = __builtin_amdgcn_readfirstlane(flag);
    asm volatile("" : "+s"(flag));
    return flag != 0;
}

} // namespace sparge::attention
