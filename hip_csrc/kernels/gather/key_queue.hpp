// The keys that a tile of rows attends, in the order of their list.
#pragma once

#include "kernels/gather/job.hpp"
#include "pipelines/element_mask.hpp"
#include "pipelines/lds_stage.hpp"

namespace sparge::attention {

// Orders a wave's own accesses to LDS, for the compiler. The hardware serves them in order.
CK_TILE_DEVICE void lanes_exchange() { asm volatile("" ::: "memory"); }

// A ring in LDS, of which each wave has its own: the token of each key, and a bit for each of the
// wave's queries that sees it. `position` is the same in all lanes, and `key` stays in its tile.
template <class C>
class QueuedKeys {
public:
    CK_TILE_DEVICE uint32_t token(int position, uint32_t key) const {
        return lds_words<1>(place(position) + key * 4)[0];
    }

    // These two are of four keys.
    CK_TILE_DEVICE Words<4> tokens(int position, uint32_t key) const {
        return lds_words<4>(place(position) + key * 4);
    }
    CK_TILE_DEVICE Words<4> viewers(int position, uint32_t key) const {
        return lds_words<4>(place(position) + key * 4 + kViewers);
    }

protected:
    static constexpr uint32_t kLength = 256;

    // Here each lane has its own position.
    CK_TILE_DEVICE void put(uint32_t position, int token, int viewers) const {
        lds_words<1>(place(position)) = token;
        lds_words<1>(place(position) + kViewers) = viewers;
    }

    int wave_ = C::wave();

private:
    static constexpr int kViewers = kLength * 4; // bytes from a token to its viewers

    CK_TILE_DEVICE LdsByte* place(uint32_t position) const {
        __shared__ __attribute__((aligned(16))) char memory[C::kWaves][2 * kViewers];
        return (LdsByte*)memory[wave_] + position % kLength * 4;
    }
};

// Reads a list 64 keys at a time, a key to a lane, and queues those that some row of the job sees.
// So a skipped entry costs no product, and every token in the queue may be loaded. After the last
// key, that one repeats without end, seen by nobody. All waves queue the same tokens.
template <class C>
class KeyQueue : public QueuedKeys<C> {
    static_assert(3 * C::kKeys + kWaveSize <= KeyQueue::kLength);

public:
    CK_TILE_DEVICE KeyQueue(const GatherArgs& args, const GatherJob& job)
        : index_(args.index), job_(job), job_queries_(job.queries(args, 0, job.rows)),
          own_queries_(C::kSliced ? job_queries_ : job.queries(args, first_row(), C::kWaveRows)),
          everyone_(scalar(own_queries_.bits<32>(own_queries_.first))),
          limit_(ck::clamp(job.first_query + index_.diagonal + 1, 0, args.seq_k)),
          entries_step_(scalar(uint32_t{kWaveSize} / index_.run_length)),
          slots_(job.entries * index_.run_length), entry_(lane_id() / index_.run_length),
          within_(lane_id() % index_.run_length) {
        request();
    }

    // Of the wave, in the job.
    CK_TILE_DEVICE int first_row() const { return C::kSliced ? 0 : this->wave_ * C::kWaveRows; }
    CK_TILE_DEVICE int bit_of(int query) const { return query - own_queries_.first; }

    // Makes the positions before `end` readable. Those more than three tiles back may be lost.
    CK_TILE_DEVICE void fill(int end) {
        // Every path ends in one request. The compiler then knows how many loads are in flight,
        // and waits for no more of K and V than it has to.
        if (written_ < end) {
            extend();
            while (__builtin_expect(written_ < end, 0)) {
                request();
                extend();
            }
            lanes_exchange();
        }
        request();
    }

    // These two are about positions that have been filled.
    CK_TILE_DEVICE bool has_key(int position) const { return position < keys_; }
    CK_TILE_DEVICE bool masked(int tile) const { return tile + C::kKeys > unmasked_; }

private:
    struct Audience {
        bool any;         // of the job's queries
        uint32_t viewers; // among the wave's
    };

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
            this->put(written_ + lane_id(), this->token(written_ - 1, 0), 0);
            written_ += kWaveSize;
            return;
        }
        const uint32_t token = start_ + within_;
        const bool exists =
            (int(lane_id()) < slots_) & (high_ == 0) & (start_ < limit_) & (token < limit_);
        const auto [any, viewers] = audience_of(token, exists);
        const uint64_t seen = __builtin_amdgcn_ballot_w64(exists & any);
        if (exists & any) {
            this->put(__builtin_amdgcn_mbcnt_hi(seen >> 32, __builtin_amdgcn_mbcnt_lo(seen, keys_)),
                      token, viewers);
        }
        const int count = __builtin_popcountll(seen);
        const uint64_t masked = __builtin_amdgcn_ballot_w64(viewers != everyone_) & seen;
        unmasked_ += (unmasked_ == keys_) & (masked == 0) ? count : 0;
        written_ = keys_ += count;

        slots_ -= kWaveSize;
        within_ += kWaveSize - entries_step_ * index_.run_length;
        const bool carries = within_ >= uint32_t(index_.run_length);
        entry_ += entries_step_ + carries;
        within_ -= carries ? index_.run_length : 0;
    }

    CK_TILE_DEVICE Audience audience_of(int token, bool exists) const {
        const uint32_t bits = mask_ | unless_bits_;
        const auto from = [&](int query) { // a rotation, since only a group with bits is that small
            return __builtin_rotateright32(bits, query - job_.first_query);
        };
        uint32_t viewers = from(own_queries_.first) & everyone_;
        uint32_t any = C::kSliced ? viewers
                                  : from(job_queries_.first) &
                                        scalar(job_queries_.bits<32>(job_queries_.first));
        if (__builtin_expect(index_.boxes != nullptr, 0)) {
            if (exists && entry_ >= job_.full) {
                const Box box = index_.boxes[mask_];
                const Box from_key{box.other_start, box.other_stop,  box.own_start,
                                   box.own_stop,    -box.max_offset, -box.min_offset};
                const Span queries = span_of(from_key, token) & job_queries_;
                viewers = queries.bits<32>(own_queries_.first) & everyone_;
                any = queries.first < queries.end;
            }
        }
        return {any != 0, viewers};
    }

    const KeyIndex& index_;
    const GatherJob& job_;
    const Span job_queries_;
    const Span own_queries_;  // of the wave
    const uint32_t everyone_; // a bit for each of those
    const uint32_t unless_bits_ = index_.query_bits ? 0 : ~0u;
    const uint32_t limit_;   // keys from here on are skipped
    const int entries_step_; // whole entries in 64 keys

    int slots_;        // keys of the list that are still to be read
    int keys_ = 0;     // that have been queued
    int unmasked_ = 0; // all of the wave's queries see the keys before this position
    int written_ = 0;  // `keys_`, and the repetitions after them

    // The lane's next key, and what has been requested for it.
    int entry_;
    uint32_t within_; // its run
    uint32_t start_, high_, mask_;
};

} // namespace sparge::attention
