// Patterns and soft-capping, as kernels of any family take them. Plain C++: the host includes this.
#pragma once

#include <algorithm>
#include <cstdint>

namespace sparge {

// Keeps the cells with own_start <= own < own_stop, other_start <= other < other_stop and
// min_offset <= other - own <= max_offset. Positions are those in the sequences.
struct Box {
    int32_t own_start, own_stop;
    int32_t other_start, other_stop;
    int32_t min_offset, max_offset; // within +-2^30
};

// Where each section of a list ends.
struct ListEnds {
    int32_t full, masked, pooled;
};

// The tables of sparge_rocm/_core/block_lut.py, in its order. Absent ones are null.
struct BlockLut {
    const int32_t* indices;
    const ListEnds* counts;
    const int32_t* mask_ids;
    const Box* boxes;
    const uint32_t* bitmasks;
    const int32_t* starts;

    int64_t batch_stride; // in lists
    int32_t head_stride;
    int32_t width; // of a list, unless there are `starts`

    // Its place in `counts` and in `starts`.
    constexpr int64_t list(int32_t batch, int32_t head, int32_t owner) const {
        return batch * batch_stride + int64_t{head} * head_stride + owner;
    }
};

// A product q.k becomes ceiling * tanh(q.k / ceiling), and then meets the scale as any other does.
struct Softcap {
    float ceiling;
    float inverse;

    static constexpr Softcap of(double softcap, double scale) { return of_ratio(softcap / scale); }

    // Both are normal numbers, whatever the ratio of the cap to the scale.
    template <class Real>
    static constexpr Softcap of_ratio(Real ratio) {
        const Real ceiling = std::clamp<Real>(ratio, 0x1p-126, 0x1p126);
        return {float(ceiling), float(1 / ceiling)};
    }
};

} // namespace sparge
