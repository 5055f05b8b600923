// The tiles that some queries of one request visit, and the keys that they see in them.
#pragma once

#include "kernels/attention/varlen_work.hpp"
#include "pipelines/mask.hpp"

namespace sparge::attention {

// Works like those of block_iterator.hpp, on one split's share of the tiles.
class VarlenIterator {
public:
    // A long request's list.
    CK_TILE_DEVICE VarlenIterator(const int32_t* list, const ListEnds* ends,
                                  const VarlenBlock& block)
        : list_(list), full_(load_uniform(&ends->full)) {
        share(load_uniform(&ends->masked), block);
    }

    // All that the window of queries first .. last touches. The full tiles lie side by side, so the
    // walk starts at the first of them and wraps around.
    CK_TILE_DEVICE VarlenIterator(const VarlenRequest& request, int first, int last,
                                  const VarlenBlock& block) {
        const auto first_key = [&](int query) {
            return ck::clamp(query + request.min_offset, 0, request.seq_k);
        };
        const auto end_key = [&](int query) {
            return ck::clamp(query + request.max_offset + 1, 0, request.seq_k);
        };
        const int begin = first_key(first) / kVarlenBlock;
        end_block_ = first_key(first) < end_key(last)
                         ? ck::integer_divide_ceil(end_key(last), kVarlenBlock)
                         : begin;
        first_full_ = ck::min(ck::integer_divide_ceil(first_key(last), kVarlenBlock), end_block_);
        full_ = end_key(first) / kVarlenBlock - first_full_;
        blocks_ = end_block_ - begin;
        share(blocks_, block);
    }

    CK_TILE_DEVICE int next() {
        if (++position_ >= end_) {
            return -1;
        }
        if (list_) {
            return load_uniform(list_ + uint32_t(position_));
        }
        const int block = first_full_ + position_;
        return block < end_block_ ? block : block - blocks_;
    }

    CK_TILE_DEVICE bool masked() const { return position_ >= full_; }

private:
    CK_TILE_DEVICE void share(uint32_t tiles, const VarlenBlock& block) {
        position_ = -1;
        end_ = tiles;
        if (block.splits > 1) [[unlikely]] {
            position_ += scalar(tiles * block.split / block.splits);
            end_ = scalar(tiles * (block.split + 1) / block.splits);
        }
    }

    const int32_t* list_ = nullptr;
    int full_;
    int position_;
    int end_;
    int first_full_ = 0, end_block_ = 0, blocks_ = 0; // of a window
};

// The keys before the request's window count as padding, so that their values are cleared.
template <class C>
class VarlenMask : public WindowMask<C, VarlenRequest> {
public:
    using VarlenMask::WindowMask::WindowMask;

    CK_TILE_DEVICE RealKeys real_keys(int block) const {
        const int unseen = this->call_.first_seen_key() - block * kVarlenBlock;
        const auto from = [](int first) {
            return first < 64 ? ~uint64_t{0} << ck::max(first, 0) : 0;
        };
        return {from(unseen), from(unseen - 64)};
    }
};

} // namespace sparge::attention
