// Attention on a ragged batch: one workgroup for each entry of the schedule and query head.
#pragma once

#include "kernels/attention/varlen_job.hpp"
#include "pipelines/sparse_pipeline.hpp"

namespace sparge::attention {

template <class C, Fp8 Format>
struct VarlenKernel {
    using Args = VarlenArgs;
    using Job = VarlenJob<C, Format>;

    static constexpr int kThreads = attention_threads(kVarlenBlock);
    static constexpr int kMinWavesPerSimd = 2;

    static CK_TILE_DEVICE void run(const Args& args) {
        const VarlenWork work = VarlenWork::schedule(args);
        if (work.is_spare()) {
            return;
        }
        if (const Job job(args, work); job.has_rows()) {
            SparsePipeline<C, Job>(job).run();
        }
    }
};

} // namespace sparge::attention
