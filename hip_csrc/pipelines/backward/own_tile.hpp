// The tokens that a workgroup holds, one to a lane: which they are, their loads and their stores.
#pragma once

#include "pipelines/backward/config.hpp"
#include "pipelines/scheduler.hpp"
#include "pipelines/tile_scores.hpp"

namespace sparge::attention::backward {

template <class C>
class OwnTile {
    using T = typename C::Element;
    using Shape = typename C::Shape;

public:
    using Operand = PackedPanel<T>[C::kChannelPanels];
    using Gradient = Panel<float, Shape>[C::kChannelPanels];

    int batch, part, kv_head, number;
    const uint32_t wave = ck::get_warp_id();
    bool real; // whether this lane's token is

    // Each XCD works through its own run of heads, whose other side then stays in its L2. Under a
    // causal mask the first keys and the last queries have the longest lists, so those go first.
    CK_TILE_DEVICE explicit OwnTile(const BackwardArgs& args) : length_(args.own.length) {
        const uint32_t tiles = uint32_t(length_ - 1) / C::kTile + 1;
        const uint32_t item = item_by_xcd(args.batch * args.parts, tiles, args.xcds);
        number = scalar(C::kByKey ? item % tiles : tiles - 1 - item % tiles);
        part = scalar(item / tiles % uint32_t(args.parts));
        batch = scalar(item / tiles / uint32_t(args.parts));
        kv_head = scalar(uint32_t(part * args.part_heads) / uint32_t(args.group));
        real = C::kByKey ? is_real_key(args, token(), length_) : token() < length_;
    }

    CK_TILE_DEVICE int token(uint32_t thread = fresh_thread()) const {
        return number * C::kTile + row(thread);
    }

    CK_TILE_DEVICE bool is_real_key(const BackwardArgs& args, int key, int length) const {
        const uint8_t* mask = args.key_mask + batch * args.key_mask_stride;
        return key < length && (!args.key_mask || mask[key]);
    }

    // A padded key may hold anything, and becomes zeros.
    CK_TILE_DEVICE void load(const AttentionOperand& source, Operand& panels) const {
        const Rows rows = rows_of<T>(source, C::kByKey ? kv_head : part);
        const int start = real ? offset<T>(rows, threadIdx.x) : rows.extent;
#pragma unroll
        for (int panel = 0; panel < C::kChannelPanels; ++panel) {
            const Words<8> words = rows.load<8>(start + panel * kPanel * sizeof(T));
            panels[panel] = ck::bit_cast<PackedPanel<T>>(words);
        }
    }

    CK_TILE_DEVICE Words<2> load_terms(const BackwardArgs& args) const {
        const AttentionOperand terms = packed(args.terms, args.heads, length_, 2);
        return rows_of<float, 2>(terms, part).template load<2>(Shape::row(0) * 8);
    }

    // A select, not a product: a padded key's zeros may have met a query that is not finite.
    CK_TILE_DEVICE void store(const AttentionOperand& target, Gradient& gradient,
                              float factor) const {
#pragma unroll
        for (auto& panel : gradient) {
            panel.update([&](float x, int) { return real ? x * factor : 0; });
        }
        if (C::kByKey && fresh_args().partial) {
            store_as<float>(target, gradient);
        } else {
            store_as<T>(target, gradient);
        }
    }

private:
    template <class U>
    CK_TILE_DEVICE void store_as(const AttentionOperand& target, const Gradient& gradient) const {
        constexpr int kEach = sizeof(Words<4>) / sizeof(U);
        const Rows rows = rows_of<U>(target, part);
        const uint32_t thread = fresh_thread();
        const int start = token(thread) < length_ ? offset<U>(rows, thread) : rows.extent;
#pragma unroll
        for (int first = 0; first < C::kChannelPanels * kPerLane; first += kEach) {
            const auto& panel = gradient[first / kPerLane];
            Words<4> words;
#pragma unroll
            for (int word = 0; word < 4; ++word) {
                const int i = first % kPerLane + word * kEach / 4;
                if constexpr (std::is_same_v<U, float>) {
                    words[word] = ck::bit_cast<int32_t>(panel[i]);
                } else {
                    words[word] = round_pair<U>(panel[i], panel[i + 1]);
                }
            }
            rows.store(start + (first / kPerLane * kPanel + first % kPerLane) * sizeof(U), words);
        }
    }

    template <class U, int Width = C::kHeadDim>
    CK_TILE_DEVICE Rows rows_of(const AttentionOperand& operand, int head) const {
        // A fused tile spans more rows than 32 bits are sure to reach, so each wave has its own.
        const int first = number * C::kWaves + wave;
        const bool exists = first * kPanel < length_;
        return Blocks<U, kPanel, Width>(operand, batch, head, length_)[exists ? first : -1];
    }

    template <class U>
    static CK_TILE_DEVICE int offset(Rows rows, uint32_t thread) {
        return Shape::row(0, thread) * rows.pitch + Shape::first_column(thread) * sizeof(U);
    }

    static CK_TILE_DEVICE int row(uint32_t thread) {
        return thread / kWaveSize * kPanel + Shape::row(0, thread);
    }

    const int length_;
};

} // namespace sparge::attention::backward
