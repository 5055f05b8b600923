// Reads a ragged batch's lengths, checks them and the page numbers, and lists its Q blocks. It also
// writes the rows that attention will not: NaN for a bad request, and zeros for no request.
#pragma once

#include "kernels/varlen/lengths.hpp"

namespace sparge::varlen {

// Every workgroup reads all the lengths and then lists a few requests, so none waits for another.
// Only that workgroup sees a request's pages, so one with a bad page keeps its shares, unused.
class ScheduleKernel {
public:
    using Args = ScheduleArgs;

    static constexpr index_t kThreads = kScheduleThreads;
    static constexpr index_t kMinWavesPerSimd = 4;

    CK_TILE_DEVICE static void run(const Args& args) {
        const int32_t each = cdiv(args.batch, args.workgroups);
        const int32_t begin = min(int32_t(blockIdx.x) * each, args.batch);
        const int32_t end = min(begin + each, args.batch);

        Shares before{}, all{};
        bool spoilt = has_bad_scale(args);
        for (int32_t number = threadIdx.x; number < args.batch; number += kThreads) {
            const Lengths lengths(args, number);
            spoilt |= !lengths.in_order;
            before.add_if(number < begin, lengths.shares());
            all.add_if(true, lengths.shares());
        }
        if (any_thread(spoilt)) {
            leave_spare(args, {});
            write_rows(args, 0, args.tokens, kBad, whole_grid(args));
            return;
        }
        sum_over_threads(before, all);

        leave_spare(args, all);
        write_rows(args, 0, args.cu_seqlens_q[0], kEmpty, whole_grid(args));
        write_rows(args, args.cu_seqlens_q[args.batch], args.tokens, kEmpty, whole_grid(args));
        before.whole_entries += all.split_entries;
        for (int32_t number = begin; number < end; ++number) {
            const Lengths lengths(args, number);
            const VarlenRequest& request = lengths.request;
            const bool sound =
                lengths.fits && !any_thread(has_bad_page(args.cache, number, request));
            list(args, sound ? number : -1, lengths, before);
            if (!sound) {
                write_rows(args, request.first_query, request.first_query + request.seq_q, kBad,
                           {threadIdx.x, kThreads});
            }
            before.add_if(true, lengths.shares());
        }
    }

private:
    static constexpr index_t kWaves = kThreads / kWaveSize;

    struct Row {
        int32_t pair; // of elements, in either dtype
        float lse;
    };
    static constexpr Row kBad{0x7fff'7fff, prediction::kNan}, kEmpty{0, -prediction::kInfinity};

    // The threads that share a loop.
    struct Team {
        uint32_t own, size;
    };

    CK_TILE_DEVICE static Team whole_grid(const Args& args) {
        return {blockIdx.x * kThreads + threadIdx.x, args.workgroups * kThreads};
    }

    // This and `has_bad_page` look at a share for each thread.
    CK_TILE_DEVICE static bool has_bad_scale(const Args& args) {
        bool bad = false;
        for (int32_t head = threadIdx.x; args.cache.k_scale && head < args.heads_k;
             head += kThreads) {
            const float scale = args.cache.k_scale[int64_t{head} * args.cache.k_scale_stride];
            bad |= !(scale > 0.0f && scale < prediction::kInfinity);
        }
        return bad;
    }

    CK_TILE_DEVICE static bool has_bad_page(const KvCache& cache, int32_t number,
                                            const VarlenRequest& request) {
        constexpr uint32_t kLoadsInFlight = 4;
        if (!cache.table || request.seq_q == 0 || request.seq_k == 0) {
            return false;
        }
        const int32_t* pages = cache.table + number * cache.table_stride;
        const uint32_t last = cache.page_size.quotient(request.seq_k - 1);
        uint32_t highest = 0;
        for (uint32_t first = cache.page_size.quotient(request.first_seen_key()); first <= last;
             first += kLoadsInFlight * kThreads) {
#pragma unroll
            for (uint32_t i = 0; i < kLoadsInFlight; ++i) {
                const uint32_t entry = ck_tile::min(first + i * kThreads + threadIdx.x, last);
                highest = ck_tile::max(highest, uint32_t(pages[entry]));
            }
        }
        return highest >= cache.pages;
    }

    // Later blocks go first, since under a causal mask they take longest. `number` is -1 for a
    // request that must not run.
    CK_TILE_DEVICE static void list(const Args& args, int32_t number, const Lengths& lengths,
                                    const Shares& before) {
        VarlenRequest request = lengths.request;
        if (lengths.is_long) {
            request.slot = before.slots;
            request.first_long_block = before.long_blocks;
        }
        if (threadIdx.x == 0 && number >= 0) {
            args.requests[number] = request;
        }
        for (int32_t i = threadIdx.x; i < lengths.shares().long_blocks; i += kThreads) {
            args.long_blocks[before.long_blocks + i] = number;
        }
        const int32_t whole = lengths.whole_blocks, splits = lengths.splits;
        for (int32_t i = threadIdx.x; i < whole; i += kThreads) {
            args.blocks[before.whole_entries + i] = {number, whole - 1 - i, 0, 1, 0};
        }
        if (const uint32_t i = threadIdx.x; i < lengths.shares().split_entries) {
            const int32_t block = i / splits;
            args.blocks[before.split_entries + i] = {
                number, whole + block, int32_t(i % splits), splits,
                before.partials + block * splits * kVarlenBlock};
        }
    }

    CK_TILE_DEVICE static void leave_spare(const Args& args, const Shares& used) {
        const Team team = whole_grid(args);
        for (uint32_t i = used.split_entries + used.whole_entries + team.own; i < args.block_count;
             i += team.size) {
            args.blocks[i] = {-1, 0, 0, 1, 0};
        }
        for (uint32_t i = used.long_blocks + team.own; i < args.long_block_count; i += team.size) {
            args.long_blocks[i] = -1;
        }
    }

    // Tokens begin .. end - 1.
    CK_TILE_DEVICE static void write_rows(const Args& args, int64_t begin, int64_t end, Row row,
                                          Team team) {
        using Piece __attribute__((aligned(4))) = int32x4_t;
        const int64_t pieces = args.heads_q * args.value_dim / 8; // of a token
        for (int64_t i = begin * pieces + team.own; i < end * pieces; i += team.size) {
            static_cast<Piece*>(args.results.out.data)[i] = {row.pair, row.pair, row.pair,
                                                             row.pair};
        }
        for (int64_t i = begin * args.heads_q + team.own; i < end * args.heads_q; i += team.size) {
            args.results.lse[i] = row.lse;
        }
    }

    CK_TILE_DEVICE static bool any_thread(bool vote) {
        __shared__ int32_t votes[kWaves];
        votes[threadIdx.x / kWaveSize] = prediction::ballot(vote) != 0;
        __syncthreads();
        int32_t any = 0;
        for (const int32_t wave : votes) {
            any |= wave;
        }
        __syncthreads();
        return __builtin_amdgcn_readfirstlane(any);
    }

    CK_TILE_DEVICE static void sum_over_threads(Shares& first, Shares& second) {
        __shared__ Shares sums[kWaves][2];
        const auto sum_over_lanes = [](int32_t& value, int32_t) {
#pragma unroll
            for (uint32_t distance = 1; distance < kWaveSize; distance *= 2) {
                value += warp_shuffle(value, threadIdx.x % kWaveSize ^ distance);
            }
        };
        first.zip({}, sum_over_lanes);
        second.zip({}, sum_over_lanes);
        if (threadIdx.x % kWaveSize == 0) {
            sums[threadIdx.x / kWaveSize][0] = first;
            sums[threadIdx.x / kWaveSize][1] = second;
        }
        __syncthreads();
        first = second = {};
        for (const auto& wave : sums) {
            first.add_if(true, wave[0]);
            second.add_if(true, wave[1]);
        }
    }
};

} // namespace sparge::varlen
