// Sets of the tokens of one block.
#pragma once

#include "kernels/predict/wave.hpp"

namespace sparge::prediction {

struct TokenSet {
    uint64_t low, high;

    // Tokens 0 .. count - 1, for any count.
    CK_TILE_DEVICE static TokenSet first(index_t count) {
        const auto word = [](index_t bits) {
            return bits >= 64 ? ~uint64_t{0} : (uint64_t{1} << max(bits, 0)) - 1;
        };
        return {word(count), word(count - 64)};
    }

    CK_TILE_DEVICE TokenSet operator&(TokenSet other) const {
        return {low & other.low, high & other.high};
    }
    CK_TILE_DEVICE TokenSet operator~() const { return {~low, ~high}; }
    CK_TILE_DEVICE bool any() const { return (low | high) != 0; }
    CK_TILE_DEVICE index_t size() const { return count_votes(low) + count_votes(high); }

    // Bit i tells whether token `start + i` is a member.
    CK_TILE_DEVICE uint64_t from(uint32_t start) const {
        // Choosing between the two members would index them, and so put the set in scratch.
        return (static_cast<unsigned __int128>(high) << 64 | low) >> start;
    }
};

// The keys of one batch item that are neither padding nor past the end.
struct RealKeys : KeyBlocks {
    const KeyBits* table; // null: no padding
    int64_t first_block;
    index_t first_real; // without a table, the keys before this one are padding

    CK_TILE_DEVICE RealKeys(const KeyBits* table_, int64_t batch, KeyBlocks keys,
                            index_t first_real_)
        : KeyBlocks(keys), table(table_), first_block(batch * keys.blocks()),
          first_real(first_real_) {}

    CK_TILE_DEVICE TokenSet of_block(index_t block) const {
        if (table) {
            // As constant memory, so that the bits of a wave's one block are in scalar registers.
            const auto& bits =
                ((const __attribute__((address_space(4))) KeyBits*)table)[first_block + block];
            return {bits.words[0], bits.words[1]};
        }
        const TokenSet inside = TokenSet::first(min(seq_k - block * block_n, block_n));
        return first_real > 0 ? inside & ~TokenSet::first(first_real - block * block_n) : inside;
    }
};

} // namespace sparge::prediction
