// Block-sparse attention: one workgroup for each Q block and head.
#pragma once

#include "kernels/attention/block_job.hpp"
#include "pipelines/sparse_pipeline.hpp"

namespace sparge::attention {

template <class C>
struct Kernel {
    using Args = AttentionArgs;

    static constexpr int kThreads = attention_threads(C::kBlockM);
    static constexpr int kMinWavesPerSimd = 2;

    static CK_TILE_DEVICE void run(const Args& args) {
        SparsePipeline<C, BlockJob<C>>(BlockJob<C>(args)).run();
    }
};

} // namespace sparge::attention
