// Which rows a workgroup computes, and which entries of which list it walks.
#pragma once

#include "kernels/gather/config.hpp"
#include "pipelines/element_mask.hpp"

namespace sparge::attention {

// Everything in it is the same in all lanes.
struct GatherJob {
    struct Row {
        int query;
        int head;
        bool real;
    };

    int batch;
    int kv_head;
    int split;
    int first_query; // of the group
    int top;         // the tile's first row in the group
    int rows;        // of the tile; not positive if the group ends before it
    int64_t start;   // of the split's entries, in `indices` and its masks
    int full;        // entries that need no mask
    int entries;

    CK_TILE_DEVICE explicit GatherJob(const GatherArgs& args) {
        const KeyIndex& index = args.index;
        const auto [walk, tile] = place(args);
        const uint32_t list = walk / args.splits, sequence = list / index.num_groups;
        const int group = scalar(list % index.num_groups);
        batch = scalar(sequence / args.heads_k);
        kv_head = scalar(sequence % args.heads_k);
        split = scalar(walk % args.splits);

        const QueryGroup own = group_of(index, group);
        first_query = own.q_start;
        top = scalar(tile * args.tile_rows);
        rows = ck::min((ck::min(own.q_stop, args.seq_q) - own.q_start) * args.group - top,
                       args.tile_rows);

        const uint32_t loads = ck::integer_divide_ceil(own.end - own.begin, kWaveSize);
        const auto edge = [&](uint32_t number) { // of the splits, in whole loads of entries
            return ck::min(own.begin + scalar(loads * number / args.splits) * kWaveSize, own.end);
        };
        const int begin = edge(split);
        start = batch * index.batch_stride + group * index.group_stride +
                kv_head * index.head_stride + begin;
        full = own.full_end - begin;
        entries = edge(split + 1) - begin;
    }

    // A row past the tile's last repeats that one.
    CK_TILE_DEVICE Row row(const GatherArgs& args, int number) const {
        const uint32_t row = top + ck::min(number, rows - 1), group = args.group;
        return {first_query + int(row / group), kv_head * args.group + int(row % group),
                number < rows};
    }

    // Of so many rows from `first` on.
    CK_TILE_DEVICE Span queries(const GatherArgs& args, int first, int count) const {
        return {scalar(row(args, first).query), scalar(row(args, first + count - 1).query + 1)};
    }

private:
    struct Place {
        uint32_t walk; // a split of a list
        uint32_t tile;
    };

    // The GPU deals workgroups round-robin to its XCDs. The tiles that walk the same keys go to the
    // same one, one after the other, so that only the first misses its L2.
    static CK_TILE_DEVICE Place place(const GatherArgs& args) {
        const uint32_t id = blockIdx.x, xcds = args.xcds, tiles = args.tiles;
        const uint32_t walks = args.batch * args.heads_k * args.index.num_groups * args.splits;
        const uint32_t round = id / (xcds * tiles), rest = id % (xcds * tiles);
        const uint32_t dealt = ck::min(xcds, walks - round * xcds);
        return {round * xcds + rest % dealt, rest / dealt};
    }

    static CK_TILE_DEVICE QueryGroup group_of(const KeyIndex& index, int group) {
        if (!index.groups) {
            const int first = group * index.group_size;
            return {first, first + index.group_size, 0, 0, index.width};
        }
        const QueryGroup* own = index.groups + group;
        return {load_uniform(&own->q_start), load_uniform(&own->q_stop), load_uniform(&own->begin),
                load_uniform(&own->full_end), load_uniform(&own->end)};
    }
};

} // namespace sparge::attention
