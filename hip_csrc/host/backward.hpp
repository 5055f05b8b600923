// The launches of the backward pass over blocks. The back end has validated the call.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <memory>
#include <utility>

#include "backward_args.hpp"
#include "host/block_lut.hpp"
#include "host/runtime.hpp"

namespace sparge::host {

// All that the calls of one plan share.
struct BackwardProblem {
    int32_t batch = 0, heads_q = 0, heads_k = 0, seq_q = 0, seq_k = 0, head_dim = 0;
    int32_t block_m = 0, block_n = 0;
    int32_t splits = 1; // workgroups that share the query heads of a tile of keys
    int32_t min_offset = 0, max_offset = 0;
    int32_t lut_batch = 1, lut_heads = 1; // the first two sizes of kv_to_q
    int32_t least_keys = 0;
    int32_t xcds = 1;
    double scale = 0, softcap = 0;
};

class BackwardLauncher {
public:
    using Loaded = std::shared_ptr<Kernel>;
    using Strided = std::array<int64_t, 4>; // an address; the strides of batch, head and token
    using Lut = std::pair<LutAddresses, LutStrides>;

    // Without the last two kernels, the pass is deterministic.
    BackwardLauncher(const BackwardProblem& problem, Loaded row_terms, Loaded round_sums,
                     Loaded keys, Loaded queries, Loaded merge_lists, Loaded fused)
        : problem_(problem), row_terms_(row_terms), round_sums_(round_sums), keys_(keys),
          queries_(queries), merge_lists_(merge_lists), fused_(fused) {}

    // `buffers` are those of the workspace, or 0 where the plan has no need of one.
    void launch(const std::array<Strided, 8>& tensors, Address lse, Address d_lse, Address key_mask,
                int64_t key_mask_stride, const Lut& q_to_kv, const Lut& kv_to_q,
                const std::array<Address, 9>& buffers, Address stream) const {
        const BackwardProblem& p = problem_;
        std::array<AttentionOperand, 8> operands;
        for (size_t i = 0; i < tensors.size(); ++i) {
            const auto& [address, batch, head, token] = tensors[i];
            operands[i] = {pointer<void>(address), batch, head, token};
        }
        const auto& [q, k, v, out, d_out, dq, dk, dv] = operands;
        const auto& [terms, dk_sums, dv_sums, dq_sums, transposed_keys, census, entries, counts,
                     starts] = buffers;

        over_tokens(*row_terms_,
                    RowTermsArgs{out, d_out, pointer<const float>(lse), pointer<const float>(d_lse),
                                 pointer<float>(terms), pointer<Census>(census), p.heads_q,
                                 p.seq_q},
                    stream);

        BackwardArgs args = by_key();
        args.own = {k, v, p.seq_k, p.block_n};
        args.other = {q, d_out, p.seq_q, p.block_m};
        args.lut = block_lut(kv_to_q.first, kv_to_q.second);
        args.choice = {pointer<const Census>(census), uint32_t(p.least_keys)};
        args.dx =
            args.partial ? packed(pointer<void>(dk_sums), args.parts, p.seq_k, p.head_dim) : dk;
        args.dy =
            args.partial ? packed(pointer<void>(dv_sums), args.parts, p.seq_k, p.head_dim) : dv;
        args.terms = pointer<float>(terms);
        args.key_mask = pointer<const uint8_t>(key_mask);
        args.key_mask_stride = key_mask_stride;

        if (fused_) {
            args.merged =
                merge({args.lut, pointer<uint32_t>(entries), pointer<ListEnds>(counts),
                       pointer<int32_t>(starts), pointer<Census>(census), p.seq_k, p.block_n},
                      stream);
            args.dq_sums = pointer<float>(dq_sums);
            args.transposed_keys = pointer<void>(transposed_keys);
            // A sum of no parts clears them, as twice as many 16-bit numbers.
            const AttentionOperand halves =
                packed(args.dq_sums, 2 * p.heads_q, p.seq_q, p.head_dim);
            round({{}, halves, 2 * p.heads_q, p.seq_q, 0, 1, args.choice}, stream);
            walk(*fused_, args, kFusedTile, stream);
            const AttentionOperand sums = packed(args.dq_sums, p.heads_q, p.seq_q, p.head_dim);
            round({sums, dq, p.heads_q, p.seq_q, 1, args.scale, args.choice}, stream);
        }
        walk(*keys_, args, backward_tile(p.block_n), stream);
        if (args.partial) {
            round({args.dx, dk, p.heads_k, p.seq_k, p.splits, 1, {}}, stream);
            round({args.dy, dv, p.heads_k, p.seq_k, p.splits, 1, {}}, stream);
        }

        std::swap(args.own, args.other);
        args.lut = block_lut(q_to_kv.first, q_to_kv.second);
        args.dx = dq;
        args.parts = p.heads_q;
        args.part_heads = 1;
        args.min_offset = p.min_offset;
        args.max_offset = p.max_offset;
        walk(*queries_, args, backward_tile(p.block_m), stream);
    }

private:
    // The numbers among the arguments of a kernel whose own side is the keys.
    BackwardArgs by_key() const {
        const BackwardProblem& p = problem_;
        BackwardArgs args{};
        args.batch = p.batch;
        args.heads = p.heads_q;
        args.parts = p.heads_k * p.splits;
        args.part_heads = p.heads_q / args.parts;
        args.group = p.heads_q / p.heads_k;
        args.partial = p.splits > 1;
        args.min_offset = -p.max_offset;
        args.max_offset = -p.min_offset;
        args.xcds = p.xcds;
        args.scale = p.scale;
        args.exponent_scale = args.scale * float(M_LOG2E);
        args.softcap = Softcap::of(p.softcap, p.scale);
        return args;
    }

    static int64_t tiles(int32_t length, int32_t tile) { return (length - 1) / tile + 1; }

    BlockLut merge(const MergeListsArgs& args, Address stream) const {
        const int64_t lists = tiles(args.seq_k, kFusedTile), heads = problem_.lut_heads;
        merge_lists_->launch(args, problem_.lut_batch * heads * lists, 64, stream);
        BlockLut merged{};
        merged.indices = reinterpret_cast<const int32_t*>(args.entries);
        merged.counts = args.counts;
        merged.starts = args.starts;
        merged.batch_stride = problem_.lut_batch > 1 ? heads * lists : 0;
        merged.head_stride = heads > 1 ? lists : 0;
        return merged;
    }

    void walk(const Kernel& kernel, const BackwardArgs& args, int32_t tile, Address stream) const {
        kernel.launch(args, tiles(args.own.length, tile) * args.batch * args.parts,
                      attention_threads(tile), stream);
    }

    void round(const RoundSumsArgs& args, Address stream) const {
        over_tokens(*round_sums_, args, stream);
    }

    template <typename Args>
    void over_tokens(const Kernel& kernel, const Args& args, Address stream) const {
        kernel.launch(args, tiles(args.length, kTokenPassRows) * problem_.batch * args.heads,
                      kTokenPassThreads, stream);
    }

    BackwardProblem problem_;
    Loaded row_terms_, round_sums_, keys_, queries_, merge_lists_, fused_;
};

} // namespace sparge::host
