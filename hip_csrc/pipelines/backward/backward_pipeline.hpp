// The gradients of one tile. Its x and y, and their gradients, stay in registers, while the other
// side's slabs pass through LDS.
#pragma once

#include "pipelines/backward/own_tile.hpp"
#include "pipelines/backward/query_gradient.hpp"
#include "pipelines/backward/score_gradients.hpp"
#include "pipelines/backward/slab_buffer.hpp"
#include "pipelines/backward/slab_images.hpp"
#include "pipelines/backward/slab_iterator.hpp"
#include "pipelines/backward/slab_mask.hpp"
#include "pipelines/backward/slab_ring.hpp"

namespace sparge::attention::backward {

template <class C>
class BackwardPipeline {
    using T = typename C::Element;
    using Gemm = PanelGemm<T, typename C::Shape>;
    using Tile = OwnTile<C>;
    using Pipeline = std::conditional_t<kGfx950, SlabImages<C>,
                                        std::conditional_t<C::kFused, SlabBuffer<C>, SlabRing<C>>>;

    // What one query head's list is walked with.
    struct Walk {
        SlabIterator<C> slabs;
        Slab slab, next;
        TermSlabs terms;
        Pipeline pipeline;
    };

public:
    CK_TILE_DEVICE explicit BackwardPipeline(const BackwardArgs& args)
        : tile_(args),
          query_gradient_(args.transposed_keys, tile_.wave, lds() + Pipeline::kLdsBytes),
          cells_(args) {}

    CK_TILE_DEVICE void run(const BackwardArgs& args) {
        tile_.load(args.own.x, x_);
        tile_.load(args.own.y, y_);
        if constexpr (C::kFused) {
            query_gradient_.transpose_keys(x_);
        } else if constexpr (!C::kByKey) {
            cells_.terms = ck::bit_cast<Terms>(tile_.load_terms(args));
        }
        const int heads = C::kByKey ? args.part_heads : 1;
        int member = 0;
#pragma nounroll
        do {
            walk_list(tile_.part * heads + member);
        } while (++member < heads);
        giving_way([&] {
            const BackwardArgs& args = fresh_args();
            tile_.store(args.dx, dx_, args.scale);
            if constexpr (C::kByKey) {
                tile_.store(args.dy, dy_, 1);
            }
        });
    }

private:
    CK_TILE_DEVICE void walk_list(int head) {
        const BackwardArgs& args = fresh_args();
        const int batch = tile_.batch, length = args.other.length;
        if constexpr (kGfx950) { // or the terms' address is worked out in vector registers
            __builtin_assume(length > 0);
        }
        SlabIterator<C> slabs(args, tile_, head);
        const Slab first = slabs.next();
        if (first.number < 0) {
            return;
        }
        Walk walk{slabs,
                  first,
                  {},
                  {packed(args.terms, args.heads, length, 2), batch, head, length},
                  {args.other, batch, C::kByKey ? head : tile_.kv_head, first.number, lds()}};
        const auto sums = QueryGradient<C>::sums_of(args, batch, head);
        request_terms(walk, first.number);
        ck::s_waitcnt<0>(); // or the compiler would wait for the tile in the loop, on every slab
        if constexpr (kGfx950) {
            settle_tile();
        }
        walk.pipeline.start();
        if constexpr (C::kFused) {
            query_gradient_.start();
        }
        __builtin_amdgcn_s_setprio(1);
        do {
            walk.next = walk.slabs.next(walk.slab);
            if constexpr (C::kFused) {
                if (__builtin_expect(walk.slabs.listed(walk.slab), 1)) {
                    multiply_slab(walk);
                } else {
                    walk.pipeline.request(walk.next.number);
                    request_terms(walk, walk.next.number);
                }
                query_gradient_.add(walk.slab.members, sums[walk.slab.number], walk.pipeline);
            } else {
                multiply_slab(walk);
            }
            walk.slab = walk.next;
        } while (walk.slab.number >= 0);
    }

    // With no write to LDS ahead of the loop, nothing else keeps these loads before the wait.
    CK_TILE_DEVICE void settle_tile() const {
#pragma unroll
        for (int panel = 0; panel < C::kChannelPanels; ++panel) {
            settle(ck::bit_cast<Words<8>>(x_[panel]));
            settle(ck::bit_cast<Words<8>>(y_[panel]));
        }
        if constexpr (!C::kByKey) {
            settle(cells_.terms);
        }
    }

    CK_TILE_DEVICE void multiply_slab(Walk& walk) {
        const Slab slab = walk.slab;
        SlabMask<C> mask;
        RealKeys real;
        LdsByte* place;
        const int32_t masked = walk.slabs.masked(slab);
        const auto if_masked = [&](auto work) {
            if (__builtin_expect(is_set(masked), 0)) {
                work();
            }
        };
        if_masked([&] {
            const BackwardArgs& args = fresh_args();
            real = real_others(args, slab.number);
            mask.prepare(args, slab.number, walk.slabs.mask_id(args, slab), tile_.token(),
                         tile_.real, real);
            if constexpr (kGfx950) { // a later wait for the bitmask would cover the next slab too
                mask.expand();
            }
        });
        ck::static_for<0, C::kSteps, 1>{}([&](auto step) {
            constexpr Cells kWeights = Cells::due(step, C::kWeightsBy, C::kWeightsGrace);
            constexpr Cells kGradients = Cells::due(step, C::kDX, C::kGrace);
            if constexpr ((C::kByKey && kWeights.any()) || kGradients.any()) {
                if_masked([&] {
                    if constexpr (!kGfx950 && step == C::kWeightsBy) {
                        mask.expand();
                    }
                    mask.clear_hidden(cells_.weights, C::kByKey ? kWeights : Cells{});
                    mask.clear_hidden(cells_.d_scores, kGradients);
                });
            }
            multiply<step>(walk.pipeline.template fragment<step>());
            keep_order();
            walk.pipeline.template move_data<step>(slab.number, walk.next.number, real);
            cells_.template work<step>(walk.pipeline);
            if constexpr (step == (kGfx950 ? 2 : C::kSteps - 3)) {
                request_terms(walk, walk.next.number);
            }
            if constexpr (C::kFused) {
                if constexpr (step == C::kDX) {
                    place = query_gradient_.place();
                }
                Spread<kPerLane, C::kDX + C::kGrace, C::kSteps - 2>::template at<step>(
                    [&](auto cell) { query_gradient_.share(cells_.d_scores, cell, place); });
            }
            keep_order();
        });
    }

    template <int Step>
    CK_TILE_DEVICE void multiply(Words<4> fragment) {
        constexpr int kChannels = C::panel_of(Step);
        const auto add = [&](auto& sums, const PackedPanel<T>& own) {
            if constexpr (Step == C::kScores || (Step == C::kDWeights && !kGfx950)) {
                sums = {};
            }
            Gemm::template accumulate<C::turn_of(Step), 0>(sums, own, fragment);
        };
        if constexpr (Step < C::kDWeights) {
            add(cells_.scores[0], x_[kChannels]);
        } else if constexpr (Step < C::kDY) {
            add(cells_.d_weights, y_[kChannels]);
        } else if constexpr (Step < C::kDX) {
            add(dy_[kChannels], cells_.weights);
        } else {
            add(dx_[kChannels], cells_.d_scores);
        }
    }

    CK_TILE_DEVICE void request_terms(Walk& walk, int slab) {
        if constexpr (C::kByKey && kGfx950) {
            walk.pipeline.request_terms(walk.terms, slab);
        } else if constexpr (C::kByKey) {
            const Rows rows = walk.terms[slab];
            const uint32_t thread = fresh_thread();
            const int query = C::Shape::first_column(thread) + thread % kPerLane;
            const Words<2> words = rows.load<2>(query * sizeof(Terms));
            cells_.terms = ck::bit_cast<Terms>(words);
        }
    }

    CK_TILE_DEVICE RealKeys real_others(const BackwardArgs& args, int slab) const {
        if (C::kByKey || !args.key_mask) {
            return {};
        }
        const int key = slab * kSlab + fresh_thread() % kSlab;
        const bool real = tile_.is_real_key(args, key, args.other.length);
        return {__builtin_amdgcn_ballot_w64(real), ~uint64_t{0}};
    }

    static CK_TILE_DEVICE LdsByte* lds() {
        constexpr int kShared = C::kFused ? QueryGradient<C>::kLdsBytes : 0;
        __shared__ __attribute__((aligned(16))) char memory[Pipeline::kLdsBytes + kShared];
        return (LdsByte*)memory;
    }

    const Tile tile_;
    QueryGradient<C> query_gradient_;
    ScoreGradients<C> cells_;
    typename Tile::Operand x_, y_;
    typename Tile::Gradient dx_ = {}, dy_ = {};
};

} // namespace sparge::attention::backward
