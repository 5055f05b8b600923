// The steps of a tile, Q K^T and then P V, and the loads and LDS accesses that go between them.
#pragma once

#include "pipelines/kv_loaders.hpp"

namespace sparge::attention {

// The tile that is being multiplied, and the one after it. A negative block loads nothing.
struct TileCursor {
    int block;
    int next_block;
    RealKeys real;
};

// For loaders that need nothing but a block's number to find it.
struct NoPages {};

// Pipelines of one kernel that need as much LDS share it, and so must take turns.
template <int Slots, int Bytes>
CK_TILE_DEVICE LdsByte* lds_slot(int stage) {
    __shared__ __attribute__((aligned(16))) char memory[Slots][Bytes];
    return (LdsByte*)memory[stage % Slots];
}

// While stage s is multiplied, stage s + 1 goes from registers to LDS and stage s + 3 is requested.
// Direct loaders need no registers, and instead a slot of LDS for each of those four stages.
// Fragments are read from LDS some steps ahead, so a stage's barrier comes while its last steps
// still have their operands. The stages past a tile's last are the first of the next tile, wherever
// that lies, so a jump adds no wait. Every wave must go through every step, in order.
template <class C, class Values = ValueLoader<C>, class Keys = KeyLoader<C, Values>,
          class Pages = NoPages>
class KvPipeline {
    static constexpr int kStages = Keys::kStages + Values::kStages;
    static constexpr int kInFlight = ck::min(2, kStages - 1); // stages
    // Direct loaders leave registers to spare, unless a skip needs them, or at 64 channels a third
    // wave. Those go to reading more fragments ahead.
    static constexpr bool kRoomy = Keys::kDirect && C::kHeadDim > 64 && C::kPvSkip == PvSkip::none;
    static constexpr int kReadAhead = kRoomy ? ck::clamp(Keys::kStageSteps / 4, 2, 4) : 2;
    static constexpr int kSlots = Keys::kRowImage ? kInFlight + 2 : 2 + kStages % 2;
    static_assert(kStages % kSlots == 0);

    static constexpr bool kPaged = !std::is_same_v<Pages, NoPages>;
    static constexpr int kValuePanels = ValueSide<C>::kChannelPanels;

public:
    using QkGemm = PanelGemm<typename C::QkElement, typename C::Shape>;
    using PvGemm = PanelGemm<typename C::PvElement, typename C::Shape>;

    static constexpr bool kDirect = Keys::kDirect;
    static constexpr int kKeySteps = Keys::kStages * Keys::kStageSteps;
    static constexpr int kValueSteps = Values::kStages * Values::kStageSteps;

    // Requests the first stages of tile `block`, of a sequence of `length` keys.
    CK_TILE_DEVICE KvPipeline(const AttentionOperand& k, const AttentionOperand& v, int length,
                              int batch, int kv_head, int block, uint32_t thread = threadIdx.x)
        : keys_({k, batch, kv_head, length}, thread),
          values_(value_tiles(v, length, batch, kv_head), thread) {
        request_first_stages(block);
    }

    // The same with other loaders.
    CK_TILE_DEVICE KvPipeline(const Keys& keys, const Values& values, int block,
                              const Pages& pages = {})
        : keys_(keys), values_(values), pages_(pages) {
        request_first_stages(block);
    }

    // Before the first step.
    CK_TILE_DEVICE void start() {
        if constexpr (kDirect) {
            await<0, parts_of(1) + parts_of(2)>({});
        } else {
            ck::static_for<0, Keys::kParts, 1>{}([&](auto part) { land<0, part>({}); });
        }
        lds_barrier();
        ck::static_for<0, kReadAhead, 1>{}([&](auto fragment) { read<fragment>(); });
    }

    // After the last step. Even the requests for no tile write to LDS.
    CK_TILE_DEVICE void finish() {
        if constexpr (kDirect) {
            ck::s_waitcnt<0>();
        }
    }

    // products = Q K^T. `between(step, half)` is called twice behind each step.
    template <class Between>
    CK_TILE_DEVICE void
    multiply_keys(typename QkGemm::Sums (&products)[C::kKeyPanels],
                  const PackedPanel<typename C::QkElement> (&queries)[C::kChannelPanels],
                  const TileCursor& tile, Between between) {
        ck::static_for<0, kKeySteps, 1>{}([&](auto step) {
            constexpr int kNumber = step / QkGemm::kSteps;
            auto& sums = products[kNumber / C::kChannelPanels];
            if constexpr (step % (kKeySteps / C::kKeyPanels) == 0) {
                sums = {};
            }
            multiply<QkGemm, step>(sums, queries[kNumber % C::kChannelPanels], tile,
                                   [&](auto half) { between(step, half); });
        });
    }

    // output += P V. A panel of weights need not be ready before its first step.
    template <class Between>
    CK_TILE_DEVICE void
    multiply_values(typename PvGemm::Sums (&output)[kValuePanels],
                    const PackedPanel<typename C::PvElement> (&weights)[C::kKeyPanels],
                    const TileCursor& tile, Between between) {
        ck::static_for<0, kValueSteps, 1>{}([&](auto step) {
            constexpr int kNumber = step / PvGemm::kSteps;
            multiply<PvGemm, kKeySteps + step>(output[kNumber % kValuePanels],
                                               weights[kNumber / kValuePanels], tile,
                                               [&](auto half) { between(step, half); });
        });
    }

    // The other waves still need this one's share of V, and its arrival at the barriers.
    CK_TILE_DEVICE void skip_values(const TileCursor& tile) {
        ck::static_for<kKeySteps, kKeySteps + kValueSteps, 1>{}(
            [&](auto step) { move_data<step, /*ReadsValues=*/false>(tile); });
    }

private:
    static constexpr int kFragments = (kKeySteps + kValueSteps) / 2;

    static constexpr bool is_key(int stage) { return stage % kStages < Keys::kStages; }

    static constexpr int first_step(int stage) {
        return stage < Keys::kStages ? stage * Keys::kStageSteps
                                     : kKeySteps + (stage - Keys::kStages) * Values::kStageSteps;
    }

    static constexpr int stage_of(int step) {
        int stage = 0;
        while (stage + 1 < kStages && first_step(stage + 1) <= step) {
            ++stage;
        }
        return stage;
    }

    static constexpr int parts_of(int stage) {
        if constexpr (Values::kStages > 0) {
            return is_key(stage) ? Keys::kParts : Values::kParts;
        }
        return Keys::kParts;
    }

    CK_TILE_DEVICE void request_first_stages(int block) {
        if constexpr (kPaged) {
            pages_.look_up(block);
        }
        ck::static_for<0, kInFlight + 1, 1>{}([&](auto stage) {
            ck::static_for<0, parts_of(stage), 1>{}(
                [&](auto part) { request<stage, part>({block, -1}); });
        });
    }

    template <class Gemm, int Step, class Own, class Between>
    CK_TILE_DEVICE void multiply(typename Gemm::Sums& sums, const Own& own, const TileCursor& tile,
                                 Between between) {
        Gemm::template accumulate<Step % Gemm::kSteps, 0>(sums, own, fragments_[Step / 2]);
        keep_order();
        between(ck::number<0>{});
        keep_order();
        if constexpr (C::Shape::kRows == 2) {
            Gemm::template accumulate<Step % Gemm::kSteps, 1>(sums, own, fragments_[Step / 2]);
            keep_order();
        }
        between(ck::number<1>{});
        move_data<Step>(tile);
        keep_order();
    }

    template <int Step, bool ReadsValues = true>
    CK_TILE_DEVICE void move_data(const TileCursor& tile) {
        constexpr int kStage = stage_of(Step), kLanding = kStage + 1;
        constexpr int kRequested = kLanding + kInFlight;
        constexpr int kBegin = first_step(kStage), kEnd = first_step(kLanding);
        constexpr int kBarrier = kEnd - 2 * kReadAhead, kLanded = (kBegin + kEnd) / 2;
        // A direct request needs no register that a landing must free first.
        using Requests = Spread<parts_of(kRequested), (kDirect ? kBegin : kLanded) / 2, kEnd / 2>;
        if constexpr (kPaged && Step == 0) {
            pages_.look_up(tile.next_block);
        }
        if constexpr (Step == kBarrier) {
            if constexpr (kDirect) {
                constexpr int kLater = parts_of(kLanding + 1) + Requests::done_before(Step / 2);
                await<kLanding % kStages, kLater>(tile.real);
            }
            lds_barrier();
        }
        if constexpr (Step % 2 == 0) {
            if constexpr (constexpr int kNext = (Step / 2 + kReadAhead) % kFragments;
                          ReadsValues || 2 * kNext < kKeySteps) {
                read<kNext>();
            }
        } else {
            if constexpr (!kDirect) {
                Spread<parts_of(kLanding), kBegin / 2, kLanded / 2>::template at<Step / 2>(
                    [&](auto part) { land<kLanding % kStages, part>(tile.real); });
            }
            Requests::template at<Step / 2>([&](auto part) { request<kRequested, part>(tile); });
        }
    }

    template <int Stage, int Part>
    CK_TILE_DEVICE void request(const TileCursor& tile) {
        with_loader<Stage % kStages>([&](auto& loader, auto& held, int stage) {
            const int block = Stage < kStages ? tile.block : tile.next_block;
            if constexpr (Part == 0 && kPaged) {
                if constexpr (Stage % kStages == 0) {
                    pages_.advance();
                }
                loader.seek(pages_.slab(block, stage));
            } else if constexpr (Part == 0) {
                loader.seek(block, stage);
            }
            if constexpr (kDirect) {
                loader.request(Part, slot(Stage));
            } else {
                loader.request(held, Part);
            }
        });
    }

    // Loads arrive in order, and `Later` have been requested since the stage's last.
    template <int Stage, int Later>
    CK_TILE_DEVICE void await(RealKeys real) {
        keep_order();
        ck::s_waitcnt<Later>();
        with_loader<Stage>(
            [&](auto& loader, auto&, int stage) { loader.mend(stage, real, slot(Stage)); });
    }

    template <int Stage, int Part>
    CK_TILE_DEVICE void land(RealKeys real) {
        with_loader<Stage>([&](auto& loader, auto& held, int stage) {
            loader.land(held, Part, stage, real, slot(Stage));
        });
    }

    template <int Stage, class Use>
    CK_TILE_DEVICE void with_loader(Use use) {
        if constexpr (is_key(Stage)) {
            use(keys_, held_keys_[Stage], Stage);
        } else {
            use(values_, held_values_[Stage - Keys::kStages], Stage - Keys::kStages);
        }
    }

    template <int Fragment>
    CK_TILE_DEVICE void read() {
        constexpr int kStage = stage_of(2 * Fragment);
        using Loader = std::conditional_t<is_key(kStage), Keys, Values>;
        fragments_[Fragment] = Loader::read(slot(kStage), Fragment - first_step(kStage) / 2);
    }

    static CK_TILE_DEVICE LdsByte* slot(int stage) {
        return lds_slot<kSlots, ck::max(Keys::kLdsBytes, Values::kLdsBytes)>(stage);
    }

    static CK_TILE_DEVICE typename Values::Tiles value_tiles(const AttentionOperand& v, int length,
                                                             int batch, int kv_head) {
        if constexpr (C::kFp8) { // whole tiles, with a row for each channel
            const AttentionOperand transposed{v.data, v.batch_stride, v.head_stride, C::kBlockN};
            return {transposed, batch, kv_head,
                    ck::integer_divide_ceil(length, C::kBlockN) * C::kHeadDim};
        } else {
            return {v, batch, kv_head, length};
        }
    }

    Keys keys_;
    Values values_;
    Pages pages_;
    // Only a few of each are live at a time.
    typename Keys::Held held_keys_[Keys::kStages];
    typename Values::Held held_values_[ck::max(Values::kStages, 1)];
    Words<4> fragments_[kFragments];
};

} // namespace sparge::attention
