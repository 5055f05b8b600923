// A workgroup's share of a batch of equal sequences: one Q block of one head.
//
// `row` counts the rows that a lane holds, and `thread` is that lane's, from `fresh_thread`.
#pragma once

#include "pipelines/block_iterator.hpp"
#include "pipelines/fill.hpp"
#include "pipelines/kv_pipeline.hpp"
#include "pipelines/pv_skip.hpp"
#include "pipelines/scheduler.hpp"

namespace sparge::attention {

template <class C>
class BlockJob {
    using Shape = typename C::Shape;

    static constexpr int kValueDim = ValueSide<C>::kHeadDim;

public:
    using Iterator = BlockIterator<C>;
    using Pipeline = KvPipeline<C>;
    using Mask = RowMask<C>;

    CK_TILE_DEVICE explicit BlockJob(const AttentionArgs& args)
        : args_(args), blocks_q_(ck::integer_divide_ceil(args.seq_q, C::kBlockM)),
          blocks_k_(ck::integer_divide_ceil(args.seq_k, C::kBlockN)),
          work_(WorkTile::schedule(args, blocks_q_)),
          first_query_(work_.q_block * C::kBlockM + ck::get_warp_id() * kPanel),
          key_scales_(args.k_scale + key_head() * blocks_k_) {}

    CK_TILE_DEVICE Iterator iterator() const { return {args_, work_, map_row(), blocks_k_}; }
    CK_TILE_DEVICE Mask mask() const { return {args_, work_.batch}; }
    CK_TILE_DEVICE SkipVote<C> vote() const { return {args_, work_.head, first_query_}; }
    CK_TILE_DEVICE const BlockLut& lut() const { return args_.lut; }
    CK_TILE_DEVICE Softcap softcap() const { return args_.softcap; }

    CK_TILE_DEVICE FillIterator<C> fill() const {
        const int groups = count_groups(args_.seq_k);
        return {args_.map + map_row() * blocks_k_, blocks_k_,
                args_.pooled.biases + key_head() * groups, groups};
    }

    // These two request the first stages of tile `block`.
    CK_TILE_DEVICE Pipeline keys(int block) const {
        return {args_.k, args_.v, args_.seq_k, work_.batch, work_.kv_head, block};
    }

    CK_TILE_DEVICE KvPipeline<C> pooled_keys(int block) {
        const PooledKeys& pooled = args_.pooled;
        const int groups = count_groups(args_.seq_k);
        key_scales_ = pooled.k_scale + key_head() * ck::integer_divide_ceil(groups, C::kBlockN);
        return {pooled.k, pooled.v, groups, work_.batch, work_.kv_head, block, fresh_thread()};
    }

    // A product times these two is a score in log2 units.
    CK_TILE_DEVICE float scale() const {
        const float scale = args_.scale * float(M_LOG2E);
        if constexpr (C::kInt8) {
            return scale * args_.q_scale[token(ck::min(query(0, threadIdx.x), args_.seq_q - 1))];
        }
        return scale;
    }

    CK_TILE_DEVICE float key_scale(int block) const {
        return C::kInt8 ? load_uniform(key_scales_ + uint32_t(block)) : 1;
    }

    CK_TILE_DEVICE void apply_v_scale(OutputPanels<C>& output, uint32_t thread) const {
        if constexpr (C::kFp8) {
            const float* scales = args_.v_scale + key_head() * kValueDim;
#pragma unroll
            for (int panel = 0; panel < kValueDim / kPanel; ++panel) {
                const float* own = scales + panel * kPanel + Shape::first_column(thread);
                output[panel].update([&](float x, int i) { return x * own[i]; });
            }
        }
    }

    CK_TILE_DEVICE int query(int row, uint32_t thread) const {
        return first_query_ + Shape::row(row, thread);
    }

    CK_TILE_DEVICE bool has_row(int row, uint32_t thread) const {
        return query(row, thread) < args_.seq_q;
    }

    // Gives a function that loads 16 bytes of the row.
    CK_TILE_DEVICE auto query_reader(int row) const {
        const Rows rows = own_rows<typename C::QkElement, C::kHeadDim>(args_.q);
        return [=](int byte) { return rows.load<4>(Shape::row(row) * rows.pitch + byte); };
    }

    // Stores the row's lse, and gives a function that stores 16 bytes of its output. They count
    // from the lane's first column.
    CK_TILE_DEVICE auto output_writer(int row, uint32_t thread, float lse) const {
        store_lse(row, thread, lse);
        const Rows rows = own_rows<typename C::Element, kValueDim>(args_.out);
        const int start = Shape::row(row, thread) * rows.pitch + Shape::first_column(thread) * 2;
        return [=](int byte, Words<4> words) { rows.store(start + byte, words); };
    }

private:
    CK_TILE_DEVICE void store_lse(int row, uint32_t thread, float lse) const {
        const int64_t own = token(query(row, thread));
        if (C::kInt8 && args_.row_bias && lse != -INFINITY) {
            lse += args_.scale * args_.row_bias[own];
            lse = __builtin_isfinite(lse) ? lse : NAN; // an infinity would pass for an empty row
        }
        if (Shape::first_column(thread) == 0) {
            args_.lse[own] = lse;
        }
    }

    CK_TILE_DEVICE int64_t map_row() const { return query_head() * blocks_q_ + work_.q_block; }
    CK_TILE_DEVICE int64_t token(int query) const { return query_head() * args_.seq_q + query; }
    CK_TILE_DEVICE int64_t query_head() const {
        return int64_t{work_.batch} * args_.heads_q + work_.head;
    }
    CK_TILE_DEVICE int64_t key_head() const {
        return int64_t{work_.batch} * args_.heads_k + work_.kv_head;
    }

    // This wave's rows of Q or of the output.
    template <class T, int Width>
    CK_TILE_DEVICE Rows own_rows(const AttentionOperand& operand) const {
        const Blocks<T, kPanel, Width> blocks(operand, work_.batch, work_.head, args_.seq_q);
        return blocks[first_query_ < args_.seq_q ? uint32_t(first_query_) / kPanel : -1];
    }

    const AttentionArgs& args_;
    int blocks_q_;
    int blocks_k_;
    WorkTile work_;
    int first_query_;         // of this wave
    const float* key_scales_; // of int8 tiles
};

} // namespace sparge::attention
