// All the launches of a kind of ragged batch: the schedule, prediction on the long requests,
// attention, and the combination of any split blocks.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <stdexcept>
#include <utility>

#include "host/plan.hpp"
#include "schedule_args.hpp"

namespace sparge::host {

// What the host knows of the batch. sparge_rocm/_core/varlen.py has the meanings.
struct VarlenProblem {
    // The long requests, as a call in which each has the most queries and keys. There may be none.
    Problem longest;
    BreakEven break_even{};
    int32_t batch = 0;
    int32_t tokens = 0;
    int32_t blocks_q = 0;
    int32_t left = -1, right = -1;
    int32_t pages = 1;
    int32_t page_size = 0; // 0 for packed keys
    int32_t packed_keys = 0;
    int32_t cache_format = 0; // an attention::Fp8
    int64_t table_stride = 0;
    std::array<int32_t, 2> scale_strides{};
    bool orders_rows = false;

    int32_t most_splits() const {
        const int64_t seen = left < 0 ? longest.seq_k : int64_t{left} + longest.seq_q;
        return count_splits(std::min<int64_t>(seen, longest.seq_k));
    }

    // A decode has one block that may be split, and the exact rows of a long request lie in two.
    int64_t block_count() const {
        const int64_t split = std::min(batch, tokens) + int64_t{2} * longest.batch;
        return blocks_q + (most_splits() - 1) * std::min<int64_t>(split, blocks_q);
    }

    int64_t partial_tokens() const {
        const int64_t split = batch + int64_t{2 * kVarlenBlock - 1} * longest.batch;
        return most_splits() > 1 ? most_splits() * std::min<int64_t>(split, tokens) : 0;
    }

    int64_t workgroups() const { return block_count() * longest.heads_q; }
};

// The long requests' `Workspace` comes first.
struct VarlenWorkspace {
    Workspace longest;
    VarlenRequest* requests = nullptr;
    VarlenBlock* blocks = nullptr;
    int32_t* long_blocks = nullptr;
    uint32_t* row_order = nullptr;
    uint16_t* partial_out = nullptr;
    float* partial_lse = nullptr;

    int64_t bytes = 0;

    VarlenWorkspace(const VarlenProblem& problem, Address base, Layout* layout = nullptr)
        : longest(problem.longest, base, layout) {
        Placer place{base, longest.bytes, layout};
        const int64_t partials = problem.partial_tokens() * problem.longest.heads_q;
        place(requests, "requests", true, problem.batch);
        place(blocks, "blocks", true, problem.block_count());
        place(long_blocks, "long_blocks", true, problem.longest.ragged_blocks_q);
        place(row_order, "row_order", problem.orders_rows, problem.workgroups());
        place(partial_out, "partial_out", true, partials * value_dim(problem.longest.head_dim));
        place(partial_lse, "partial_lse", true, partials);
        bytes = place.bytes;
    }
};

class VarlenPlan {
public:
    using Loaded = Plan::Loaded;

    // The strides of K and V in `arguments` lead to the next page, head and token, and those of Q
    // and the output to the next batch item, head and token. The last two kernels may be null.
    VarlenPlan(const VarlenProblem& problem, const Arguments& arguments, const NamedStages& stages,
               Loaded schedule, Loaded attend, Loaded row_order, Loaded combine)
        : problem_(problem), arguments_(arguments), stages_(stages), schedule_(std::move(schedule)),
          attend_(std::move(attend)), row_order_(std::move(row_order)),
          combine_(std::move(combine)) {}

    // `inputs` are the tensors of a VarlenProblem, in its order.
    void launch(const std::array<Address, 9>& inputs, Address out, Address lse, Address workspace,
                Address stream, int32_t max_seq_k) const {
        if (max_seq_k > problem_.longest.seq_k) {
            throw std::invalid_argument("the plan's workspace is for at most " +
                                        std::to_string(problem_.longest.seq_k) + " keys");
        }
        const auto& [q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_k, table, k_scale, v_scale] =
            inputs;
        Arguments call = arguments_;
        call.q.address = q;
        call.k.address = k;
        call.v.address = v;
        call.out.address = out;
        call.lse = lse;
        call.workspace = workspace;
        call.stream = stream;
        const KvCache cache{call.k.operand(),
                            call.v.operand(),
                            pointer<const int32_t>(table),
                            problem_.table_stride,
                            problem_.page_size ? Divisor::of(problem_.page_size) : Divisor{},
                            uint32_t(problem_.pages),
                            pointer<const float>(k_scale),
                            pointer<const float>(v_scale),
                            problem_.scale_strides[0],
                            problem_.scale_strides[1]};
        const VarlenWorkspace buffers(problem_, workspace);
        VarlenArgs args = attention_args(call, cache, buffers);

        ScheduleArgs schedule = schedule_args(args, buffers);
        schedule.cu_seqlens_q = pointer<const int32_t>(cu_seqlens_q);
        schedule.cu_seqlens_k = pointer<const int32_t>(cu_seqlens_k);
        schedule.seqused_k = pointer<const int32_t>(seqused_k);
        schedule.max_seq_k = max_seq_k;
        schedule_->launch(schedule, schedule.workgroups, kScheduleThreads, stream);

        const LongRequests requests{cache,
                                    buffers.requests,
                                    buffers.long_blocks,
                                    problem_.cache_format,
                                    args.tables.most_blocks_k,
                                    args.tables.most_groups,
                                    args.heads_k,
                                    args.softcap};
        stages_.launch(Launcher(problem_.longest, call, &requests));
        if (row_order_) {
            order_rows(args, buffers, stream);
        }
        for (const Kernel* kernel : {attend_.get(), combine_.get()}) {
            if (kernel) {
                kernel->launch(args, problem_.workgroups(), attention_threads(kVarlenBlock),
                               stream);
            }
        }
    }

private:
    VarlenArgs attention_args(const Arguments& call, const KvCache& cache,
                              const VarlenWorkspace& buffers) const {
        const Problem& longest = problem_.longest;
        const Workspace& tables = buffers.longest;
        const int64_t channels = value_dim(longest.head_dim);
        VarlenArgs args{};
        args.q = call.q.operand();
        args.results = {call.out.operand(), pointer<float>(call.lse)};
        args.partials = {{buffers.partial_out, 0, channels, longest.heads_q * channels},
                         buffers.partial_lse};
        args.cache = cache;
        args.tables = {longest.fills ? tables.map : nullptr,
                       tables.indices,
                       reinterpret_cast<const ListEnds*>(tables.counts),
                       tables.group_k,
                       tables.group_v,
                       tables.group_biases,
                       longest.keys().blocks(),
                       count_groups(longest.seq_k)};
        args.requests = buffers.requests;
        args.blocks = buffers.blocks;
        args.row_order = buffers.row_order;
        args.block_count = problem_.block_count();
        args.heads_q = longest.heads_q;
        args.heads_k = longest.heads_k;
        args.scale = call.scale;
        args.softcap = call.softcap;
        return args;
    }

    ScheduleArgs schedule_args(const VarlenArgs& attention, const VarlenWorkspace& buffers) const {
        // One for each request, and enough to clear a batch that is mostly padding. Each reads all
        // the lengths, so no more than an MI300X runs at once.
        constexpr int64_t kRowsEach = 1024, kMost = 1024;
        const int64_t clearing = int64_t{problem_.tokens} * attention.heads_q / kRowsEach;
        ScheduleArgs args{};
        args.cache = attention.cache;
        args.requests = buffers.requests;
        args.blocks = buffers.blocks;
        args.long_blocks = buffers.long_blocks;
        args.results = attention.results;
        args.break_even = problem_.break_even;
        args.batch = problem_.batch;
        args.block_count = attention.block_count;
        args.long_block_count = problem_.longest.ragged_blocks_q;
        args.tokens = problem_.tokens;
        args.packed_keys = problem_.packed_keys;
        args.max_seq_q = problem_.longest.seq_q;
        args.left = problem_.left;
        args.right = problem_.right;
        args.exact_rows = arguments_.exact_rows;
        args.heads_q = attention.heads_q;
        args.heads_k = attention.heads_k;
        args.value_dim = value_dim(problem_.longest.head_dim);
        args.workgroups = std::min(std::max<int64_t>(problem_.batch, clearing), kMost);
        return args;
    }

    void order_rows(const VarlenArgs& attention, const VarlenWorkspace& buffers,
                    Address stream) const {
        RaggedRowOrderArgs args{};
        args.attention = attention;
        args.order = buffers.row_order;
        args.rows = problem_.workgroups();
        args.overhead = 1;
        args.longest = problem_.longest.row_overhead() + problem_.longest.blocks_k();
        args.xcds = arguments_.xcds;
        row_order_->launch(args, args.classes(), kRowOrderThreads, stream);
    }

    VarlenProblem problem_;
    Arguments arguments_;
    Stages stages_;
    Loaded schedule_, attend_, row_order_, combine_;
};

} // namespace sparge::host
