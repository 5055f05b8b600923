// Which row of the map each attention workgroup computes.
//
// The rows are sorted into classes of about one length, the longest first, and keep their order
// within a class. Each class is cut into one run for each XCD. So the XCDs get equal loads, long
// rows start first, and rows that read the same K and V at the same pace share an L2.
#pragma once

#include "kernels/predict/wave.hpp"

namespace sparge::prediction {

// The rows of a launch over [B, Hq, Nq].
struct MapRows {
    using Args = RowOrderArgs;

    CK_TILE_DEVICE static uint32_t row(const Args& args, uint32_t item) {
        if (!args.head_remap) {
            return item;
        }
        const uint32_t sequence = item / args.blocks_q, batch = sequence / args.launch_heads;
        const uint32_t head = args.head_remap[sequence % args.launch_heads];
        return (batch * args.heads_q + head) * args.blocks_q + item % args.blocks_q;
    }

    CK_TILE_DEVICE static uint32_t kept(const Args& args, uint32_t row) {
        return args.kept ? args.kept[row] : listed(args, row);
    }

    // A list may name a block many times.
    CK_TILE_DEVICE static uint32_t listed(const Args& args, uint32_t row) {
        const uint32_t sequence = row / args.blocks_q;
        const int64_t list =
            args.lut.list(sequence / args.heads_q, sequence % args.heads_q, row % args.blocks_q);
        return ck_tile::min<uint32_t>(args.lut.counts[list].masked, args.longest - args.overhead);
    }
};

// Every workgroup reads all the lengths and places one class, so none waits for another.
template <typename Rows = MapRows>
class RowOrderKernel {
public:
    using Args = typename Rows::Args;

    static constexpr index_t kThreads = kRowOrderThreads;
    static constexpr index_t kMinWavesPerSimd = 4;

    CK_TILE_DEVICE static void run(const Args& args) {
        uint32_t longest = args.longest;
        for (uint32_t i = 0; i < blockIdx.x; ++i) {
            longest = next_length_class(longest);
        }
        const uint32_t shorter = next_length_class(longest);
        const auto in_class = [&](uint32_t length) {
            return shorter < length && length <= longest;
        };

        __shared__ Tally tallies[kWaves];
        Tally own{};
        for_each_row(args, [&](uint32_t, uint32_t length) {
            own.longer += count_votes(ballot(length > longest));
            own.members += count_votes(ballot(in_class(length)));
        });
        if (threadIdx.x % kWaveSize == 0) {
            tallies[wave()] = own;
        }
        __syncthreads();
        if (own.members == 0) {
            return;
        }

        Tally all{};
        uint32_t rank = 0;
        for (uint32_t other = 0; other < kWaves; ++other) {
            all.longer += tallies[other].longer;
            all.members += tallies[other].members;
            rank += other < wave() ? tallies[other].members : 0;
        }
        const Workgroups workgroups(all.longer, all.longer + all.members, args.xcds);
        for_each_row(args, [&](uint32_t row, uint32_t length) {
            const uint64_t members = ballot(in_class(length));
            if (in_class(length)) {
                args.order[workgroups.by_xcd(rank + votes_before(members))] = row;
            }
            rank += count_votes(members);
        });
    }

private:
    static constexpr uint32_t kWaves = kThreads / kWaveSize;
    static constexpr uint32_t kLoadsInFlight = 4;

    struct Tally {
        uint32_t longer, members;
    };

    // A range of the attention kernel's grid. Workgroup i runs on XCD i % xcds.
    class Workgroups {
    public:
        CK_TILE_DEVICE Workgroups(uint32_t begin, uint32_t end, uint32_t xcds)
            : xcds_(xcds), begin_{begin / xcds, begin % xcds}, end_{end / xcds, end % xcds} {}

        // Counts through those of XCD 0, then those of XCD 1, and so on.
        CK_TILE_DEVICE uint32_t by_xcd(uint32_t rank) const {
            for (uint32_t xcd = 0;; ++xcd) {
                const uint32_t first = begin_.dealt_to(xcd), count = end_.dealt_to(xcd) - first;
                if (rank < count) {
                    return (first + rank) * xcds_ + xcd;
                }
                rank -= count;
            }
        }

    private:
        struct Bound {
            uint32_t rounds, rest;

            CK_TILE_DEVICE uint32_t dealt_to(uint32_t xcd) const { return rounds + (xcd < rest); }
        };

        uint32_t xcds_;
        Bound begin_, end_;
    };

    CK_TILE_DEVICE static uint32_t wave() {
        return __builtin_amdgcn_readfirstlane(threadIdx.x / kWaveSize);
    }

    // The whole wave calls visit(row, length) for its share of the launch's rows, in order. Lanes
    // past the end get length 0, which is in no class.
    template <typename Visit>
    CK_TILE_DEVICE static void for_each_row(const Args& args, Visit visit) {
        constexpr uint32_t kStep = kLoadsInFlight * kWaveSize;
        const uint32_t share = cdiv(args.rows, kWaves * kStep) * kStep;
        const uint32_t end = ck_tile::min((wave() + 1) * share, args.rows);
        for (uint32_t first = wave() * share; first < end; first += kStep) {
            uint32_t items[kLoadsInFlight], rows[kLoadsInFlight], kept[kLoadsInFlight];
#pragma unroll
            for (uint32_t i = 0; i < kLoadsInFlight; ++i) {
                items[i] = first + i * kWaveSize + threadIdx.x % kWaveSize;
                rows[i] = Rows::row(args, ck_tile::min(items[i], end - 1));
                kept[i] = Rows::kept(args, rows[i]);
            }
#pragma unroll
            for (uint32_t i = 0; i < kLoadsInFlight; ++i) {
                visit(rows[i], items[i] < end ? kept[i] + args.overhead : 0);
            }
        }
    }
};

} // namespace sparge::prediction
