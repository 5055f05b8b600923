// The launches of a kind of gather call: attention, and then the combination of any splits.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "gather_args.hpp"
#include "host/runtime.hpp"

namespace sparge::host {

class GatherPlan {
public:
    using Loaded = std::shared_ptr<Kernel>;
    using Strides = std::array<int64_t, 4>;

    // `args` has all but the addresses and what grows with the keys. Its `out` and `lse` are the
    // results, and its `seq_q` the queries that the index covers. `combine` is null with one split.
    GatherPlan(const GatherArgs& args, Loaded attend, int32_t threads, Loaded combine)
        : args_(args), attend_(std::move(attend)), threads_(threads), combine_(std::move(combine)) {
    }

    // `operands` are q, k, v, q_pe, k_pe, k_scale and v_scale, and `tables` those of the KeyIndex.
    // `results` are out and lse, and then the same of the splits.
    void launch(const std::array<Address, 7>& operands, const std::array<Address, 5>& tables,
                const std::array<Address, 4>& results, Address stream, int32_t seq_k,
                int64_t diagonal, const Strides& k_strides, const Strides& v_strides,
                const Strides& k_pe_strides, const Strides& k_scale_strides,
                bool shares_k_pe) const {
        GatherArgs args = args_;
        AttentionOperand* const views[] = {&args.q,    &args.k,       &args.v,      &args.q_pe,
                                           &args.k_pe, &args.k_scale, &args.v_scale};
        for (size_t i = 0; i < operands.size(); ++i) {
            views[i]->data = pointer<void>(operands[i]);
        }
        for (const auto& [view, strides] : {std::pair{&args.k, k_strides},
                                            {&args.v, v_strides},
                                            {&args.k_pe, k_pe_strides},
                                            {&args.k_scale, k_scale_strides}}) {
            view->batch_stride = strides[0];
            view->head_stride = strides[1];
        }
        if (shares_k_pe) {
            args.k_pe.head_stride = 0;
        }
        args.index.indices = pointer<void>(tables[0]);
        args.index.groups = pointer<QueryGroup>(tables[1]);
        args.index.query_bits = pointer<uint32_t>(tables[2]);
        args.index.box_ids = pointer<int32_t>(tables[3]);
        args.index.boxes = pointer<Box>(tables[4]);
        args.index.diagonal = std::clamp<int64_t>(diagonal, -args.seq_q, seq_k);
        args.seq_k = seq_k;
        args.out.data = pointer<void>(results[0]);
        args.lse.data = pointer<void>(results[1]);

        if (args.splits == 1) {
            attend(args, stream);
        } else {
            attend_in_splits(args, pointer<float>(results[2]), pointer<float>(results[3]), stream);
        }
    }

private:
    void attend(const GatherArgs& args, Address stream) const {
        const int64_t lists = int64_t{args.batch} * args.heads_k * args.index.num_groups;
        attend_->launch(args, lists * args.splits * args.tiles, threads_, stream);
    }

    void attend_in_splits(GatherArgs args, float* outs, float* lses, Address stream) const {
        const int32_t heads = args.heads_k * args.group, channels = args.value_dim;
        const CombineArgs combined{outs,  lses,       args.out, args.lse,
                                   heads, args.seq_q, channels, args.splits};
        const int64_t rows = int64_t{heads} * args.seq_q;
        args.out = {outs, rows * channels, int64_t{args.seq_q} * channels, channels};
        args.lse = {lses, rows, args.seq_q, 1};
        attend(args, stream);
        const int32_t parts = (channels + kCombinedChannels - 1) / kCombinedChannels;
        combine_->launch(combined, args.batch * rows * parts, kCombineThreads, stream);
    }

    GatherArgs args_;
    Loaded attend_;
    int32_t threads_;
    Loaded combine_;
};

} // namespace sparge::host
