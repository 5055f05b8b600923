// A wave's rows of a gather job: their softmax under the list's masks, and their results.
#pragma once

#include "kernels/gather/key_queue.hpp"
#include "pipelines/mask.hpp"
#include "pipelines/softmax.hpp"
#include "pipelines/tile_cap.hpp"
#include "pipelines/token_rows.hpp"

namespace sparge::attention {

// Writes `value(0)` to `value(Count - 1)`, rounded if `Out` has 16 bits.
template <int Count, class Out, class Value>
CK_TILE_DEVICE void store_channels(Out* out, Value value) {
    constexpr int kPerWord = 4 / sizeof(Out), kWords = ck::min(Count / kPerWord, 4);
#pragma unroll
    for (int first = 0; first < Count; first += kWords * kPerWord) {
        Words<kWords> words;
#pragma unroll
        for (int word = 0; word < kWords; ++word) {
            const int i = first + word * kPerWord;
            if constexpr (kPerWord == 1) {
                words[word] = ck::bit_cast<int32_t>(value(i));
            } else {
                words[word] = round_pair<Out>(value(i), value(i + 1));
            }
        }
        store_words<kWords>(out + first, words);
    }
}

template <class C>
class WaveRows {
    using Shape = typename C::Shape;
    using Scores = TileScores<C>;

public:
    OnlineSoftmax<C> softmax;
    Panel<float, Shape> output[C::kChannelPanels] = {};

    // `k_scale` is a factor that the products lack.
    CK_TILE_DEVICE WaveRows(const GatherArgs& args, const GatherJob& job, const KeyQueue<C>& queue,
                            float k_scale = 1)
        : args_(args), job_(job), queue_(queue),
          factor_(ck::bit_cast<float>(
              scalar(ck::bit_cast<int>(args.scale * float(M_LOG2E) * k_scale)))) {
#pragma unroll
        for (int row = 0; row < Shape::kRows; ++row) {
            bits_ |= queue.bit_of(own(row).query) << 8 * row;
        }
    }

    // The lane's row of that number.
    CK_TILE_DEVICE GatherJob::Row own(int row, uint32_t thread = threadIdx.x) const {
        return job_.row(args_, queue_.first_row() + Shape::row(row, thread));
    }

    // Before the first tile, once it is in the queue.
    CK_TILE_DEVICE void start() {
#pragma unroll
        for (int row = 0; row < Shape::kRows; ++row) { // unmasked tiles come first
            softmax.note_keys(row, !queue_.masked(0));
        }
    }

    // With their factor, and no element yet.
    CK_TILE_DEVICE Scores new_scores() const {
        Scores scores;
#pragma unroll
        for (int row = 0; row < Shape::kRows; ++row) {
            scores.factor[row] = factor_;
        }
        return scores;
    }

    // Whether the scores of the tile at that position differ from its scaled products.
    CK_TILE_DEVICE bool changes(int tile) const { return queue_.masked(tile) | capped(); }

    // The long way to a tile's scores, which also moves the softmax's origin if it has to.
    CK_TILE_DEVICE void adjust(Scores& scores, int tile) {
        if (capped()) {
            TileCap<Capping>(args_.softcap).template apply<0, Scores::kElements>(scores.panels);
        }
        scores.apply_factor(
            [&](int row) { return changes(tile) || softmax.row_exceeds(scores, row); });
        if (queue_.masked(tile)) {
            apply_mask(scores, tile);
        }
        scores.find_largest();
        if (softmax.exceeds(scores)) {
            softmax.rescale(scores, output);
        }
    }

    // Writes lse, and calls `store_row(row, address, thread)` for each of the lane's real rows.
    template <class StoreRow>
    CK_TILE_DEVICE void store(StoreRow store_row) {
        typename Shape::PerRow lse;
        softmax.finish(output, lse);
        const uint32_t thread = fresh_thread();
        const int item = job_.batch * args_.splits + job_.split;
#pragma unroll
        for (int row = 0; row < Shape::kRows; ++row) {
            const auto [query, head, real] = own(row, thread);
            if (!real) {
                continue;
            }
            if ((C::kSliced ? thread : thread % kWaveSize) < Shape::kSize) {
                *TokenRows<float>(args_.lse, item, head)[query] = lse[row];
            }
            if (args_.splits > 1) {
                store_row(row, TokenRows<float>(args_.out, item, head)[query], thread);
            } else {
                store_row(row, TokenRows<typename C::Element>(args_.out, item, head)[query],
                          thread);
            }
        }
    }

private:
    struct Capping : C {
        static constexpr bool kCapped = true;
        static constexpr bool kSavesRegisters = false;
    };

    CK_TILE_DEVICE bool capped() const {
        return C::kCache == Fp8::none && args_.softcap.ceiling != 0;
    }

    CK_TILE_DEVICE void apply_mask(Scores& scores, int tile) {
        uint32_t bits = bits_;
        asm volatile("" : "+v"(bits)); // so that they are not unpacked ahead of the loop
        const auto bit = [&](int row) { return bits >> 8 * row & 31; };
        constexpr int kFours = Shape::kRun / 4;
        uint32_t any = 0;
#pragma unroll
        for (int four = 0; four < C::kKeyPanels * kFours; ++four) {
            auto& panel = scores.panels[four / kFours];
            const Words<4> viewers =
                queue_.viewers(tile, four / kFours * kPanel + C::first_key(four % kFours));
#pragma unroll
            for (int key = 0; key < 4; ++key) {
                any |= viewers[key];
#pragma unroll
                for (int row = 0; row < Shape::kRows; ++row) {
                    const int i = row * Shape::kRun + four % kFours * 4 + key;
                    panel.set(i, select_by_bit(viewers[key], bit(row), panel[i], -INFINITY));
                }
            }
        }
#pragma unroll
        for (int row = 0; row < Shape::kRows; ++row) {
            softmax.note_keys(row, any >> bit(row) & 1);
        }
    }

    const GatherArgs& args_;
    const GatherJob& job_;
    const KeyQueue<C>& queue_;
    const float factor_; // from a product to a score, in a scalar register
    uint32_t bits_ = 0;  // a byte for each of the lane's rows: its bit among a key's viewers
};

} // namespace sparge::attention
