// Merges the lists of the key blocks in each fused tile, and counts how much they overlap.
#pragma once

#include "backward_args.hpp"
#include "kernels/predict/wave.hpp"
#include "pipelines/rows.hpp"

namespace sparge::attention::backward {

// A wave takes a tile, and a lane the full or the masked section of one chunk's list. All whose
// next block is the lowest share an entry. That is right for any lists, and best for sorted ones.
struct MergeListsKernel : prediction::WaveKernel<MergeListsArgs> {
    static CK_TILE_DEVICE void run(const Args& args) {
        const BlockLut& lut = args.lut;
        const uint32_t tiles = uint32_t(args.seq_k - 1) / kFusedTile + 1;
        const uint32_t blocks = (uint32_t(args.seq_k - 1) >> __builtin_ctz(args.block_n)) + 1;
        const uint32_t member = threadIdx.x % kMemberBits, masked = member % 2;
        const uint32_t key = blockIdx.x % tiles * kFusedTile + member / 2 * kChunk;
        const uint32_t block = key >> __builtin_ctz(args.block_n);

        const int32_t* indices = nullptr;
        int left = 0;
        if (block < blocks) {
            const int64_t list = int64_t{blockIdx.x / tiles} * blocks + block;
            const ListEnds ends = lut.counts[list];
            indices = lut.indices + (lut.starts ? lut.starts[list] : list * lut.width);
            indices += masked ? ends.full : 0;
            left = masked ? ends.masked - ends.full : ends.full;
        }
        uint32_t chunks = 0, start = 0;
#pragma unroll
        for (int lane = 0; lane < kMemberBits; ++lane) {
            chunks += __builtin_amdgcn_readlane(left, lane);
        }
        if (threadIdx.x == 0) { // room for lists that share nothing
            start = atomicAdd(&args.census->chunks, chunks) / (args.block_n / kChunk);
        }

        int count = 0;
        for (; any_lane(left > 0); ++count) {
            const float next = left > 0 ? *indices : INFINITY; // exact below 2^24
            const float lowest = -prediction::run_reduce<kMemberBits>(-next, prediction::Max{});
            uint32_t members = __builtin_amdgcn_ballot_w64(next == lowest) % (1 << kMemberBits);
            members &= ~((members & 0x55) << 1); // a block may be in both sections of one list
            if (threadIdx.x == 0) {
                args.entries[start + count] = uint32_t(lowest) << kMemberBits | members;
            }
            const int taken = members >> member & 1;
            indices += taken;
            left -= taken;
        }
        if (threadIdx.x == 0) {
            atomicAdd(&args.census->entries, count);
            args.starts[blockIdx.x] = start;
            args.counts[blockIdx.x] = {count, count, count};
        }
    }
};

} // namespace sparge::attention::backward
