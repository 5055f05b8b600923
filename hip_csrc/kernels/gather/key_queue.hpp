// The keys that a tile of rows attends, in the order of their list.
#pragma once

#include "kernels/gather/job.hpp"
#include "pipelines/element_mask.hpp"
#include "pipelines/lds_stage.hpp"

namespace sparge::attention {

// Orders a wave's own accesses to LDS, for the compiler. The hardware serves them in order.
CK_TILE_DEVICE void lanes_exchange() { asm volatile("" ::: "memory"); }

// Reads a list 64 keys at a time, a key to a lane, and queues in LDS those that some row sees. So a
// skipped entry costs no product, and every token in the queue may be loaded. After the last key,
// that one repeats without end, seen by nobody. Each wave has a queue of its own.
template <class C>
class KeyQueue {
public:
    CK_TILE_DEVICE KeyQueue(const GatherArgs& args, const GatherJob& job)
        : index_(args.index), job_(job), first_query_(scalar(job.row(args, 0).query)),
          everyone_(scalar(~0u >> (31 - (job.row(args, job.rows - 1).query - first_query_)))),
          limit_(ck::clamp(job.first_query + index_.diagonal + 1, 0, args.seq_k)),
          entries_step_(scalar(uint32_t{kWaveSize} / index_.run_length)),
          slots_(job.entries * index_.run_length), entry_(lane_id() / index_.run_length),
          within_(lane_id() % index_.run_length) {
        request();
    }

    // Makes the positions before `end` readable. Those more than three tiles back may be lost.
    CK_TILE_DEVICE void fill(int end) {
        // The first turn stands apart, since its entries were requested long ago: the compiler
        // would otherwise wait for all the loads that have been issued since.
        if (written_ < end) {
            extend();
            while (__builtin_expect(written_ < end, 0)) {
                extend();
            }
            lanes_exchange();
        }
    }

    // These two are about positions that have been filled.
    CK_TILE_DEVICE bool has_key(int position) const { return position < keys_; }
    CK_TILE_DEVICE bool masked(int tile) const { return tile + C::kKeys > unmasked_; }

    // Of the tile at that position: the lane's key in a strip, and the four of its quarter.
    CK_TILE_DEVICE uint32_t token(int tile, int strip) const {
        return lds_words<1>(place(tile) + lane_in_quarter() * 4 + strip * 64)[0];
    }
    CK_TILE_DEVICE Words<4> tokens(int tile, int strip) const {
        return lds_words<4>(place(tile) + quarter() * 16 + strip * 64);
    }

    // For each of those four, a bit for each query that sees it.
    CK_TILE_DEVICE Words<4> viewers(int tile, int strip) const {
        return lds_words<4>(place(tile) + quarter() * 16 + strip * 64 + kViewers);
    }
    CK_TILE_DEVICE int bit_of(int query) const { return query - first_query_; }

private:
    static constexpr uint32_t kLength = 256;
    static constexpr int kViewers = kLength * 4; // bytes from a token to its viewers
    static_assert(3 * C::kKeys + kWaveSize <= kLength);

    CK_TILE_DEVICE LdsByte* place(uint32_t position) const {
        __shared__ __attribute__((aligned(16))) char memory[C::kWaves][2 * kViewers];
        return (LdsByte*)memory[wave_] + position % kLength * 4;
    }

    CK_TILE_DEVICE void put(uint32_t position, int token, int viewers) const {
        lds_words<1>(place(position)) = token;
        lds_words<1>(place(position) + kViewers) = viewers;
    }

    // The lane's entry of a table, or 0 past the split's end or if there is no such table.
    CK_TILE_DEVICE uint32_t load(const void* table, int bytes, bool exists, int byte = 0) const {
        const Rows entries{(char*)table + job_.start * bytes, bytes,
                           scalar(exists ? job_.entries * bytes : 0)};
        return entries.load<1>(entry_ * bytes + byte)[0];
    }

    CK_TILE_DEVICE void request() {
        const void* masks = index_.boxes ? (const void*)index_.box_ids : index_.query_bits;
        start_ = load(index_.indices, index_.entry_bytes, true);
        high_ = load(index_.indices, index_.entry_bytes, index_.entry_bytes == 8, 4);
        mask_ = load(masks, 4, masks != nullptr);
    }

    CK_TILE_DEVICE void extend() {
        if (__builtin_expect(slots_ <= 0, 0)) {
            lanes_exchange();
            put(written_ + lane_id(), lds_words<1>(place(written_ - 1))[0], 0);
            written_ += kWaveSize;
            return;
        }
        const uint32_t token = start_ + within_;
        const bool exists =
            (int(lane_id()) < slots_) & (high_ == 0) & (start_ < limit_) & (token < limit_);
        const uint32_t viewers = viewers_of(token, exists) & -uint32_t{exists};
        const uint64_t seen = __builtin_amdgcn_ballot_w64(viewers != 0);
        if (viewers != 0) {
            put(__builtin_amdgcn_mbcnt_hi(seen >> 32, __builtin_amdgcn_mbcnt_lo(seen, keys_)),
                token, viewers);
        }
        const int count = __builtin_popcountll(seen);
        const uint64_t seen_by_all = __builtin_amdgcn_ballot_w64(viewers == everyone_);
        unmasked_ += (unmasked_ == keys_) & (seen_by_all == seen) ? count : 0;
        written_ = keys_ += count;

        slots_ -= kWaveSize;
        within_ += kWaveSize - entries_step_ * index_.run_length;
        const bool carries = within_ >= uint32_t(index_.run_length);
        entry_ += entries_step_ + carries;
        within_ -= carries ? index_.run_length : 0;
        request();
    }

    CK_TILE_DEVICE uint32_t viewers_of(int token, bool exists) const {
        if (__builtin_expect(index_.boxes && exists && entry_ >= job_.full, 0)) {
            const Box box = index_.boxes[mask_];
            const Box from_key{box.other_start, box.other_stop,  box.own_start,
                               box.own_stop,    -box.max_offset, -box.min_offset};
            return span_of(from_key, token).bits<32>(first_query_) & everyone_;
        }
        return (mask_ >> ((first_query_ - job_.first_query) & 31) | unless_bits_) & everyone_;
    }

    const KeyIndex& index_;
    const GatherJob& job_;
    const int wave_ = C::wave();
    const int first_query_;   // of the tile of rows
    const uint32_t everyone_; // a bit for each of its queries
    const uint32_t unless_bits_ = index_.query_bits ? 0 : ~0u;
    const uint32_t limit_;   // keys from here on are skipped
    const int entries_step_; // whole entries in 64 keys

    int slots_;        // keys of the list that are still to be read
    int keys_ = 0;     // that have been queued
    int unmasked_ = 0; // all queries see the keys before this position
    int written_ = 0;  // `keys_`, and the repetitions after them

    // The lane's next key, and what has been requested for it.
    int entry_;
    uint32_t within_; // its run
    uint32_t start_, high_, mask_;
};

} // namespace sparge::attention
