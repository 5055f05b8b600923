// The backward pass over blocks: one workgroup for each tile of the side that owns the lists.
#pragma once

#include "pipelines/backward/backward_pipeline.hpp"

namespace sparge::attention::backward {

template <class C>
struct Kernel {
    using Args = BackwardArgs;

    static constexpr int kThreads = C::kWaves * kWaveSize;
    static constexpr int kMinWavesPerSimd = 2;

    static CK_TILE_DEVICE void run(const Args& args) {
        if (fuses(args.choice) == C::kFused) {
            BackwardPipeline<C>(args).run(args);
        }
    }
};

} // namespace sparge::attention::backward
