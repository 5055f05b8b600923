// The geometry of one row of the block map: what its masks leave of each tile, and which tiles are
// kept whatever their score.
#pragma once

#include "kernels/predict/token_set.hpp"

namespace sparge::prediction {

// Blocks begin .. end - 1.
struct BlockRange {
    index_t begin, end;

    CK_TILE_DEVICE bool contains(index_t block) const { return begin <= block && block < end; }

    // One of `count` nearly equal parts.
    CK_TILE_DEVICE BlockRange split(index_t part, index_t count) const {
        const index_t size = cdiv(max(end - begin, 0), count);
        return {begin + part * size, min(begin + (part + 1) * size, end)};
    }

    // Calls visit(block) with 64 adjacent blocks at a time, one to a lane. The wave stays together
    // so that it can vote, so the last call may pass blocks beyond the end.
    template <typename Visit>
    CK_TILE_DEVICE void for_each(Visit visit) const {
#pragma nounroll
        for (index_t start = begin; start < end; start += kWaveSize) {
            visit(start + lane());
        }
    }
};

struct MapRow {
    index_t first_query, last_query;
    index_t min_offset, max_offset;
    RealKeys keys;

    // The blocks that the window touches.
    CK_TILE_DEVICE BlockRange visible_range() const {
        return {keys.block_of(max(first_query + min_offset, 0)),
                keys.block_of(min(last_query + max_offset, keys.seq_k - 1)) + 1};
    }

    // Whether the window lets every query see the whole block, up to the end of the sequence.
    CK_TILE_DEVICE bool covers(index_t block) const {
        const index_t first_key = block * keys.block_n;
        return min(first_key + keys.block_n, keys.seq_k) - 1 - first_query <= max_offset &&
               first_key - last_query >= min_offset;
    }

    // kDropped if no query sees a key of the block, which may be any number.
    CK_TILE_DEVICE TileKind kind(index_t block) const {
        if (!visible_range().contains(block)) {
            return kDropped;
        }
        const index_t first_key = block * keys.block_n;
        const TokenSet real = keys.of_block(block);
        const TokenSet in_window = TokenSet::first(last_query + max_offset + 1 - first_key) &
                                   ~TokenSet::first(first_query + min_offset - first_key);
        return covers(block) && real.size() == keys.block_n ? kFull
               : (real & in_window).any()                   ? kMasked
                                                            : kDropped;
    }
};

// Whether one of the rule's dense spans, as a slice of `length` tokens, meets tokens first .. last.
CK_TILE_DEVICE bool meets_dense_tokens(const SelectionRule& rule, index_t length, index_t first,
                                       index_t last) {
    const auto resolve = [&](index_t bound) {
        return bound < 0 ? max(bound + length, 0) : min(bound, length);
    };
    bool meets = false;
#pragma nounroll
    for (index_t span = 0; span < rule.dense_spans; ++span) {
        const index_t start = resolve(rule.dense_tokens[2 * span]);
        const index_t stop = resolve(rule.dense_tokens[2 * span + 1]);
        meets |= max(start, first) < min(stop, last + 1);
    }
    return meets;
}

// How many of queries begin .. end - 1 are real. A query is padding if its diagonal key is.
CK_TILE_DEVICE float count_real_queries(const RealKeys& keys, index_t diagonal, index_t begin,
                                        index_t end) {
    const index_t first_key = clamp(begin + diagonal, 0, keys.seq_k);
    const index_t end_key = clamp(end + diagonal, 0, keys.seq_k);
    const BlockRange range{keys.block_of(first_key), keys.blocks_before(end_key)};
    index_t real = 0;
    range.for_each([&](index_t block) {
        if (range.contains(block)) {
            real += (keys.of_block(block) & TokenSet::first(end_key - block * keys.block_n) &
                     ~TokenSet::first(first_key - block * keys.block_n))
                        .size();
        }
    });
    const index_t without_key = end - begin - (end_key - first_key);
    return wave_reduce(real, Sum{}) + without_key;
}

// Whether the row holds one of the last `exact_rows` queries, counted with or without padding.
CK_TILE_DEVICE bool holds_last_queries(const SelectionRule& rule, const MapRow& row,
                                       index_t seq_q) {
    const index_t end = row.last_query + 1;
    return seq_q - end < rule.exact_rows ||
           (rule.exact_rows > 0 && row.keys.table &&
            count_real_queries(row.keys, rule.diagonal, end, seq_q) < rule.exact_rows &&
            count_real_queries(row.keys, rule.diagonal, row.first_query, end) > 0);
}

// Whether a block's position alone keeps it in this row.
CK_TILE_DEVICE bool is_forced(const SelectionRule& rule, const MapRow& row, index_t block) {
    const BlockRange diagonal{row.keys.block_of(row.first_query + rule.diagonal) -
                                  rule.before_diagonal,
                              row.keys.block_of(row.last_query + rule.diagonal) + 1};
    const index_t first_key = block * row.keys.block_n;
    return meets_dense_tokens(rule, row.keys.seq_k, first_key, first_key + row.keys.block_n - 1) ||
           (rule.attention_sink && block == 0) || (rule.keep_diagonal && diagonal.contains(block));
}

} // namespace sparge::prediction
