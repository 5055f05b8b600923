// Statistics of one block of Q, K or V, gathered in a single pass over its tokens.
#pragma once

#include "kernels/predict/strided_source.hpp"
#include "kernels/predict/token_set.hpp"

namespace sparge::prediction {

// A block of tokens, which `Tokens` reads a slice of rows at a time.
template <typename Slice_, typename Tokens>
struct TokenBlock {
    using Slice = Slice_;
    using Values = typename Slice::template Tile<float>;
    using PerChannel = typename Slice::PerChannel;

    Tokens source;
    index_t rows;     // those inside the tensor
    TokenSet padding; // empty in a block of more than 128 rows
    PerChannel centre = filled<PerChannel>(0.0f);

    CK_TILE_DEVICE TokenBlock(const Tokens& source_, index_t rows_, TokenSet padding_ = {})
        : source(source_), rows(rows_), padding(padding_ & TokenSet::first(rows_)) {}

    CK_TILE_DEVICE index_t tokens() const { return rows - padding.size(); }

    // The slice from row `start` on, less the centre, with zeros for tokens that are not real.
    CK_TILE_DEVICE Values load(index_t start) const {
        const auto tokens = source.template read<Slice>(start, rows - start);
        Values values;
        Slice::sweep([&](auto element, auto, auto channel) {
            values(element) = type_convert<float>(tokens[element]) - centre[channel];
        });
        if (rows - start < Slice::kRows || padding.any()) [[unlikely]] {
            const uint64_t real = TokenSet::first(rows - start).low & ~padding.from(start % 128);
            asm volatile(""); // keeps this a branch
            Slice::sweep([&](auto element, auto row, auto) {
                // A select, not a product: padding may hold NaN.
                values(element) = real >> Slice::row_number(row) & 1 ? values[element] : 0.0f;
            });
        }
        return values;
    }

    // Calls visit(start, values) for each slice that has a row inside the tensor.
    template <typename Visit>
    CK_TILE_DEVICE void for_each_slice(Visit visit) const {
#pragma nounroll
        for (index_t start = 0; start < rows; start += Slice::kRows) {
            visit(start, load(start));
        }
    }
};

// The same block, with zeros for NaN and infinity.
template <typename Block>
struct FinitePart : Block {
    template <typename Visit>
    CK_TILE_DEVICE void for_each_slice(Visit visit) const {
        Block::for_each_slice([&](index_t start, const auto& values) {
            visit(start, tile_elementwise_in(finite_or_zero, values));
        });
    }
};

// A block of K or V, by its number in [B, Hk, Nk].
struct KeyBlockPlace {
    uint32_t sequence; // batch item and head
    index_t first_key;
    index_t rows;

    CK_TILE_DEVICE KeyBlockPlace(KeyBlocks keys, uint32_t item) {
        const uint32_t blocks = keys.blocks();
        sequence = item / blocks;
        first_key = item % blocks * keys.block_n;
        rows = min(keys.seq_k - first_key, keys.block_n);
    }

    template <typename T, typename Slice, typename Args, typename Source>
    CK_TILE_DEVICE auto block_of(const AttentionOperand& tensor, const Args& args,
                                 const Source& source) const {
        const uint32_t batch = sequence / args.heads_k;
        const RealKeys real(args.key_bits, batch, args.keys, source.first_real);
        auto tokens = source.template tokens<T>(tensor, batch, sequence % args.heads_k, first_key);
        return TokenBlock<Slice, decltype(tokens)>(tokens, rows,
                                                   ~real.of_block(args.keys.block_of(first_key)));
    }
};

// The mean of the tokens; zeros if there is none.
template <typename Slice>
struct MeanPool {
    typename Slice::PerChannel sum = filled<typename Slice::PerChannel>(0.0f);

    template <typename Values>
    CK_TILE_DEVICE void add(const Values& values) {
        Slice::sweep([&](auto element, auto, auto channel) { sum(channel) += values[element]; });
    }

    CK_TILE_DEVICE auto finish(index_t tokens) {
        block_tile_reduce_xor_sync(sum, Sum{});
        // A true division, so that equal tokens pool to exactly their value in a ragged block too.
        const float divisor = max(tokens, 1);
        tile_elementwise_inout([&](float& channel) { channel /= divisor; }, sum);
        return sum;
    }
};

// The mean cosine over all pairs of tokens, which is the squared length of their mean direction.
template <typename Slice>
struct SimilarityPool {
    typename Slice::PerChannel directions = filled<typename Slice::PerChannel>(0.0f);

    template <typename Values>
    CK_TILE_DEVICE void add(const Values& values) {
        auto lengths = filled<typename Slice::PerRow>(0.0f);
        Slice::sweep([&](auto element, auto row, auto) {
            lengths(row) += values[element] * values[element];
        });
        Slice::reduce_rows(lengths, Sum{});
        const auto inverses = tile_elementwise_in(
            [](float square) { return square > 0.0f ? __builtin_amdgcn_rsqf(square) : 0.0f; },
            lengths);
        Slice::sweep([&](auto element, auto row, auto channel) {
            directions(channel) += values[element] * inverses[row];
        });
    }

    CK_TILE_DEVICE float finish(index_t tokens) {
        block_tile_reduce_xor_sync(directions, Sum{});
        float square = 0.0f;
        tile_elementwise_inout([&](float channel) { square += channel * channel; }, directions);
        // Each channel is held by kRowLanes lanes.
        const float pairs = max(tokens * tokens, 1) * Slice::kRowLanes;
        // Rounding must not lift a block over a threshold of 1, which means "never similar".
        return fminf(wave_reduce(square, Sum{}) / pairs, 1.0f);
    }
};

template <typename PerChannel>
struct BlockStats {
    PerChannel mean;
    float similarity;
};

// visit(start, values) sees every slice too, so that other work can share the pass.
template <typename Block, typename Visit>
CK_TILE_DEVICE auto pool(const Block& block, bool with_similarity, Visit visit) {
    MeanPool<typename Block::Slice> mean;
    SimilarityPool<typename Block::Slice> similarity;
    block.for_each_slice([&](index_t start, const auto& values) {
        mean.add(values);
        if (with_similarity) {
            similarity.add(values);
        }
        visit(start, values);
    });
    const index_t tokens = block.tokens();
    return BlockStats<typename Block::PerChannel>{
        mean.finish(tokens), with_similarity ? similarity.finish(tokens) : 1.0f};
}

} // namespace sparge::prediction
