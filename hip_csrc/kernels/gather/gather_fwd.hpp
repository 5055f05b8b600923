// Attention over lists of keys: a workgroup for each tile of a group's rows and split of its list.
#pragma once

#include "kernels/gather/sliced_pipeline.hpp"
#include "kernels/gather/tall_pipeline.hpp"

namespace sparge::attention {

template <class C>
struct GatherKernel {
    using Args = GatherArgs;
    using Pipeline = std::conditional_t<C::kSliced, SlicedPipeline<C>, TallPipeline<C>>;

    static constexpr int kThreads = C::kWaves * kWaveSize;
    static constexpr int kMinWavesPerSimd = 2;

    static CK_TILE_DEVICE void run(const Args& args) {
        if (const GatherJob job(args); job.rows > 0) {
            KeyQueue<C> queue(args, job);
            Pipeline(args, job, queue).run();
        }
    }
};

} // namespace sparge::attention
