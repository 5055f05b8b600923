// Loads tiles of one request's K or V from a cache, for `KvPipeline`. In each stage a wave loads
// from a single slab, and so from a single page, through one buffer descriptor.
#pragma once

#include "pipelines/fp8.hpp"
#include "pipelines/kv_pipeline.hpp"
#include "varlen_args.hpp"

namespace sparge::attention {

// What a cache's scales must be multiplied by.
template <class T, Fp8 Format>
constexpr float kCacheFactor = Fp8Widener<T, Format>::kFactor;

template <class T>
constexpr float kCacheFactor<T, Fp8::none> = 1;

// Where a slab lies. Unless it is `read`, the other fields may hold anything.
struct Slab {
    uint32_t page;
    uint32_t token; // within the page
    int last;       // of its keys
    bool read;
};

// Finds a wave's slabs, for K and V alike. The table is read by a vector load: a scalar one would
// return out of order with the reads of LDS, and hold them all up.
template <int StageSlabs>
class PageWalk {
public:
    CK_TILE_DEVICE PageWalk(const KvCache& cache, const VarlenRequest& request, int number)
        : page_size_(cache.page_size), pages_(cache.pages),
          first_(request.first_seen_key() & -kSlabKeys), span_(ck::max(request.seq_k - first_, 0)),
          own_key_(uint32_t(ck::get_warp_id()) % StageSlabs * kSlabKeys) {
        const int entries =
            cache.table && span_ > 0 ? page_size_.quotient(request.seq_k - 1) + 1 : 0;
        table_ = {(char*)(cache.table + number * cache.table_stride), 0, scalar(4 * entries)};
    }

    // Requests the pages of a tile. Lane s gets that of stage s, or 0 from past the table's end.
    CK_TILE_DEVICE void look_up(int block) {
        const uint32_t key = first_key(block, fresh_thread() % kStages);
        next_ = table_.load<1>(4 * page_size_.quotient(key))[0];
    }

    // Turns to the tile that was last looked up.
    CK_TILE_DEVICE void advance() { current_ = next_; }

    // It is not read if the request sees none of them, or if the cache lacks their page.
    CK_TILE_DEVICE Slab slab(int block, int stage) const {
        const uint32_t page = __builtin_amdgcn_readlane(current_, stage);
        const int key = first_key(block, stage);
        const uint32_t seen = page < pages_ ? key - first_ : span_; // the keys before it
        return {page, page_size_.remainder(key),
                int(ck::min<uint32_t>(span_ - 1 - seen, kSlabKeys - 1u)), seen < span_};
    }

private:
    static constexpr int kStages = kVarlenBlock / (StageSlabs * kSlabKeys);

    CK_TILE_DEVICE int first_key(int block, int stage) const {
        return block * kVarlenBlock + own_key_ + stage * StageSlabs * kSlabKeys;
    }

    Divisor page_size_;
    uint32_t pages_;
    int first_;     // key of the first slab that the request sees
    uint32_t span_; // keys from there on
    int own_key_;   // within a stage
    Rows table_;
    int32_t current_, next_;
};

// `Landing` must keep each wave to the slab that PageWalk gives it. An fp8 cache is widened on its
// way from the registers to LDS.
template <class Landing, Fp8 Format>
class PagedLoader : public Landing {
    static constexpr int kElementBytes = Format == Fp8::none ? 2 : 1;
    static constexpr int kLoadWords = Landing::kWords * kElementBytes / 2;
    static constexpr int kRowBytes = Landing::kChannelSpan * kPanel * kElementBytes;
    static_assert(Landing::start_of(1).byte == 0, "a stage must hold whole keys");

public:
    static constexpr bool kDirect = Landing::kRowImage && Format == Fp8::none;

    struct Held {
        Words<kLoadWords> parts[Landing::kParts];
    };

    CK_TILE_DEVICE PagedLoader(const AttentionOperand& operand, int head, int first_key)
        : Landing(threadIdx.x),
          data_(reinterpret_cast<uint64_t>(operand.data) +
                (head * operand.head_stride + first_key * operand.token_stride) * kElementBytes),
          page_pitch_(operand.batch_stride * kElementBytes),
          pitch_(operand.token_stride * kElementBytes), offsets_(threadIdx.x, pitch_) {}

    CK_TILE_DEVICE void seek(Slab slab) {
        // The top bits of a wild address would land in the other fields of the descriptor.
        constexpr uint64_t kAddressBits = (uint64_t{1} << 48) - 1;
        const uint64_t address = data_ + slab.page * page_pitch_ + uint64_t{slab.token} * pitch_;
        const int extent = slab.last * pitch_ + kRowBytes;
        source_ = {(char*)(address & kAddressBits), int(pitch_), scalar(slab.read ? extent : 0)};
    }

    CK_TILE_DEVICE void request(Held& held, int part) {
        held.parts[part] = source_.template load<kLoadWords>(offsets_.get(part, pitch_));
    }

    CK_TILE_DEVICE void request(int part, LdsByte* slot) {
        source_.load_to_lds(offsets_.get(part, pitch_), this->chunk(part, slot));
    }

    CK_TILE_DEVICE void land(Held& held, int part, int stage, RealKeys real, LdsByte* slot) {
        if (part == 0) {
#pragma unroll
            for (int each = 0; each < Landing::kParts; ++each) {
                landing_.parts[each] = widen(held.parts[each]);
            }
        }
        Landing::land(landing_, part, stage, real, slot);
    }

private:
    static CK_TILE_DEVICE Words<Landing::kWords> widen(Words<kLoadWords> words) {
        if constexpr (Format == Fp8::none) {
            return words;
        } else {
            return Fp8Widener<typename Landing::Element, Format>::template widen<kLoadWords>(words);
        }
    }

    uint64_t data_;
    uint64_t page_pitch_;
    uint32_t pitch_;
    Rows source_;
    PartOffsets<Landing, kElementBytes, /*InSlab=*/true> offsets_;
    typename Landing::Held landing_;
};

template <class C, Fp8 Format, bool WithValues>
struct PagedParts {
    static_assert(C::kBlockN == kVarlenBlock);

    template <bool IsValues, class Otherwise>
    using Loader =
        PagedLoader<std::conditional_t<kGfx950 && WithValues,
                                       ImageLanding<C, typename C::Element, IsValues>, Otherwise>,
                    Format>;

    using Keys = Loader<false, SlabLanding<C, WithValues ? 1 : 2>>;
    using Values =
        std::conditional_t<WithValues, Loader<true, TransposeLanding<C, true>>, NoLoader>;
    using Pages = PageWalk<Keys::kStageSlabs>;
    using Pipeline = KvPipeline<C, Values, Keys, Pages>;
};

template <class C, Fp8 Format, bool WithValues = true>
using PagedPipeline = typename PagedParts<C, Format, WithValues>::Pipeline;

// Requests the first stages of tile `block` of request `number`. Keys past its end read as 0, and
// so do whole slabs before its first seen key. The other unseen ones are read as they are.
template <class C, Fp8 Format, bool WithValues = true>
CK_TILE_DEVICE PagedPipeline<C, Format, WithValues>
paged_pipeline(const KvCache& cache, const VarlenRequest& request, int number, int kv_head,
               int block) {
    using Parts = PagedParts<C, Format, WithValues>;
    const typename Parts::Keys keys(cache.k, kv_head, request.first_key);
    const typename Parts::Pages pages(cache, request, number);
    if constexpr (WithValues) {
        return {keys, {cache.v, kv_head, request.first_key}, block, pages};
    } else {
        return {keys, NoLoader(), block, pages};
    }
}

} // namespace sparge::attention
