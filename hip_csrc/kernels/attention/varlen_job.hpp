// A workgroup's share of a ragged batch. Its members mean what BlockJob's do.
//
// In a long request it is one Q block of one head. In a short one all heads of a GQA group visit
// the same tiles, so the block's (query, head) pairs are dealt to the group's workgroups, 128 to
// each, and a decode takes one of them.
#pragma once

#include "kernels/attention/varlen_tiles.hpp"
#include "pipelines/fill.hpp"
#include "pipelines/paged_loader.hpp"
#include "pipelines/pv_skip.hpp"
#include "pipelines/token_rows.hpp"

namespace sparge::attention {

template <class C, Fp8 Format>
class VarlenJob {
    using Shape = typename C::Shape;
    using T = typename C::Element;
    static_assert(C::kBlockM == kVarlenBlock && Shape::kRows == 1);

    static constexpr int kValueDim = ValueSide<C>::kHeadDim;

public:
    using Iterator = VarlenIterator;
    using Pipeline = PagedPipeline<C, Format>;
    using Mask = VarlenMask<C>;

    CK_TILE_DEVICE VarlenJob(const VarlenArgs& args, const VarlenWork& work)
        : args_(args), work_(work), request_(work.request(args)) {
        const uint32_t group = uint32_t(args.heads_q) / args.heads_k;
        kv_head_ = work.head / group;
        heads_ = request_.is_long() ? 1 : group;
        first_head_ = request_.is_long() ? work.head : kv_head_ * group;
        first_pair_ = (work.head - first_head_) * kVarlenBlock;
        pairs_ = work.queries(request_) * heads_;
        scale_ = args.scale * cache_scale(args.cache.k_scale, args.cache.k_scale_stride);
        if constexpr (C::kCapped) {
            const Softcap softcap = Softcap::of_ratio(args.softcap / scale_);
            softcap_ = {scalar_float(softcap.ceiling), scalar_float(softcap.inverse)};
        }
    }

    CK_TILE_DEVICE bool has_rows() const { return first_pair_ < pairs_; }

    CK_TILE_DEVICE Iterator iterator() const {
        if (request_.is_long()) {
            return {args_.tables.indices + map_start(), args_.tables.counts + list(), work_.block};
        }
        const uint32_t last_pair = ck::min(first_pair_ + kVarlenBlock, pairs_) - 1;
        return {request_, scalar(query_of(first_pair_)), scalar(query_of(last_pair)), work_.block};
    }

    CK_TILE_DEVICE Mask mask() const { return Mask(request_); }
    CK_TILE_DEVICE SkipVote<C> vote() const { return {}; }
    CK_TILE_DEVICE Softcap softcap() const { return softcap_; }

    CK_TILE_DEVICE FillIterator<C> fill() const {
        const LongTables& tables = args_.tables;
        const bool fills = tables.map && request_.is_long() && work_.block.split == 0;
        return {tables.map + map_start(), fills ? blocks_k() : 0, tables.biases + first_group(),
                count_groups(request_.seq_k)};
    }

    CK_TILE_DEVICE Pipeline keys(int block) const {
        return paged_pipeline<C, Format>(args_.cache, request_, work_.block.request, kv_head_,
                                         block);
    }

    CK_TILE_DEVICE KvPipeline<C> pooled_keys(int block) const {
        const auto operand = [&](const void* data, int dim) {
            return AttentionOperand{(T*)data + first_group() * dim, 0, 0, dim};
        };
        return KvPipeline<C>(operand(args_.tables.pooled_k, C::kHeadDim),
                             operand(args_.tables.pooled_v, kValueDim),
                             count_groups(request_.seq_k), 0, 0, block, fresh_thread());
    }

    CK_TILE_DEVICE float scale() const { return scalar_float(scale_ * float(M_LOG2E)); }
    CK_TILE_DEVICE float key_scale(int /*block*/) const { return 1; }

    CK_TILE_DEVICE void apply_v_scale(OutputPanels<C>& output, uint32_t /*thread*/) const {
        if constexpr (Format != Fp8::none) {
            const float scale = cache_scale(args_.cache.v_scale, args_.cache.v_scale_stride);
#pragma unroll
            for (auto& panel : output) {
                panel.update([&](float x, int) { return x * scale; });
            }
        }
    }

    CK_TILE_DEVICE int query(int /*row*/, uint32_t thread) const { return query_of(pair(thread)); }

    CK_TILE_DEVICE bool has_row(int /*row*/, uint32_t thread) const {
        return pair(thread) < pairs_;
    }

    // Spare rows repeat the last one.
    CK_TILE_DEVICE auto query_reader(int /*row*/) const {
        const auto [place, head] = row_of(ck::min(pair(threadIdx.x), pairs_ - 1));
        const T* start = TokenRows<T>(args_.q, 0, head)[first_token() + place];
        return [=](int byte) { return load_words<4>(start + byte / sizeof(T)); };
    }

    CK_TILE_DEVICE auto output_writer(int /*row*/, uint32_t thread, float lse) const {
        const auto [place, head] = row_of(pair(thread));
        const bool split = work_.block.splits > 1;
        const VarlenResults whole = args_.results, partial = args_.partials;
        const int token =
            (split ? work_.first_partial(request_, work_.block.split) : first_token()) + place;
        if (Shape::first_column(thread) == 0) {
            (split ? partial : whole).lse[int64_t{token} * args_.heads_q + head] = lse;
        }
        T* start = TokenRows<T>((split ? partial : whole).out, 0, head,
                                Shape::first_column(thread))[token];
        return [=](int byte, Words<4> words) { store_words<4>(start + byte / sizeof(T), words); };
    }

private:
    struct Row {
        int place; // of its query in the block
        int head;
    };

    CK_TILE_DEVICE int first_token() const { return request_.first_query + work_.first_query(); }

    static CK_TILE_DEVICE float scalar_float(float value) {
        return ck::bit_cast<float>(scalar(ck::bit_cast<int32_t>(value)));
    }

    CK_TILE_DEVICE float cache_scale(const float* scales, int stride) const {
        return Format == Fp8::none
                   ? 1
                   : load_uniform(scales + int64_t{kv_head_} * stride) * kCacheFactor<T, Format>;
    }

    CK_TILE_DEVICE uint32_t pair(uint32_t thread) const {
        return first_pair_ + thread / kWaveSize * kPanel + Shape::row(0, thread);
    }

    // The query of a pair, within the block. As with `fresh_thread`, no register is set aside for
    // the divisor's reciprocal.
    CK_TILE_DEVICE uint32_t place_of(uint32_t pair) const {
        uint32_t heads = scalar(heads_);
        if (heads == 1) {
            return pair;
        }
        asm volatile("" : "+s"(heads));
        return pair / heads;
    }

    CK_TILE_DEVICE int query_of(uint32_t pair) const {
        return work_.first_query() + place_of(pair);
    }

    CK_TILE_DEVICE Row row_of(uint32_t pair) const {
        const uint32_t place = place_of(pair);
        return {int(place), int(first_head_ + pair - place * heads_)};
    }

    // The places of a long request's row in its tables.
    CK_TILE_DEVICE int blocks_k() const {
        return ck::integer_divide_ceil(request_.seq_k, kVarlenBlock);
    }
    CK_TILE_DEVICE int64_t rows_before() const {
        return int64_t{request_.first_long_block} * args_.heads_q;
    }
    CK_TILE_DEVICE int64_t own_row() const {
        return int64_t{work_.head} * ck::integer_divide_ceil(request_.seq_q, kVarlenBlock) +
               work_.block.q_block;
    }
    CK_TILE_DEVICE int64_t list() const { return rows_before() + own_row(); }
    CK_TILE_DEVICE int64_t map_start() const {
        return rows_before() * args_.tables.most_blocks_k + own_row() * blocks_k();
    }
    CK_TILE_DEVICE int64_t first_group() const {
        return int64_t{request_.slot} * args_.heads_k * args_.tables.most_groups +
               int64_t{kv_head_} * count_groups(request_.seq_k);
    }

    const VarlenArgs& args_;
    VarlenWork work_;
    VarlenRequest request_;
    int kv_head_;
    int first_head_;
    uint32_t heads_;      // that share the block's rows
    uint32_t first_pair_; // of this workgroup
    uint32_t pairs_;      // in the block
    float scale_;         // natural
    Softcap softcap_ = {};
};

} // namespace sparge::attention
