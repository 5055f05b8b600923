// Turns what a wave has loaded of K and V into operands: an fp8 cache is widened, and scaled.
#pragma once

#include "kernels/gather/slice_loaders.hpp"
#include "pipelines/tile_scores.hpp"

namespace sparge::attention {

// A head's scales are no part of the operands. K's goes onto the products, and V's onto the output.
// A token's own scale differs from key to key, so there the scaled numbers are rounded.
template <class C>
class CacheReader {
    using T = typename C::Element;
    using Widener = Fp8Widener<T, C::kCache>;

    static constexpr bool kByToken = C::kForm == CacheForm::rows;
    static_assert(!kByToken || (C::kLatent && C::kDim == kScaleGroup));

public:
    struct Keys {
        StoredChannels<C> channels;
        float scale; // of the wave's slice, if it is the token's own
    };
    using Values = ValueStrip<C, typename C::Stored>;

    CK_TILE_DEVICE CacheReader(const GatherArgs& args, const GatherJob& job)
        : args_(args), job_(job), loader_(args, args.k, args.k_pe, job.batch, job.kv_head),
          scales_(args.k_scale, job.batch, job.kv_head, C::wave()),
          key_factor_(head_factor(args.k_scale)) {}

    CK_TILE_DEVICE void request(Keys& keys, uint32_t token) const {
        loader_.request(keys.channels, token);
        if constexpr (kByToken) {
            keys.scale = ck::bit_cast<float>(int32_t{load_words<1>(scales_[token])[0]});
        }
    }

    // The operand of that number, as `ScoreChannels` counts them.
    CK_TILE_DEVICE Words<2> operand(const Keys& keys, int i) const {
        const auto& [main, pe] = keys.channels;
        if (i >= C::kDim / 16) {
            return widen(pe.operand(i - C::kDim / 16));
        }
        if constexpr (kByToken) {
            // `round_pair` would carry a NaN whose bits are all ones over into a zero.
            const float scale = __builtin_isnan(keys.scale) ? NAN : keys.scale * Widener::kFactor;
            return Widener::widen(main.operand(i)[0], [&](ck::fp32x2_t pair) {
                return round_pair<T>(pair[0] * scale, pair[1] * scale);
            });
        } else {
            return widen(main.operand(i));
        }
    }

    CK_TILE_DEVICE ValueStrip<C> widen(const Values& values) const {
        ValueStrip<C> wide;
#pragma unroll
        for (int key = 0; key < 4; ++key) {
            wide.keys[key] = widen<ValueStrip<C>::kWords>(values.keys[key]);
        }
        return wide;
    }

    // What the products of K's widened channels lack: all of them, or those before the positions.
    CK_TILE_DEVICE float score_factor() const {
        return C::kForm == CacheForm::pe16 ? 1 : key_factor_;
    }
    CK_TILE_DEVICE float main_factor() const { return key_factor_; }

    CK_TILE_DEVICE float output_factor() const { return head_factor(args_.v_scale); }

private:
    template <int N = 2, class Stored>
    static CK_TILE_DEVICE Words<N> widen(Stored stored) {
        if constexpr (sizeof(Stored) == sizeof(Words<N>)) {
            return stored;
        } else {
            return Widener::template widen<N / 2>(stored);
        }
    }

    CK_TILE_DEVICE float head_factor(const AttentionOperand& scale) const {
        if constexpr (C::kCache == Fp8::none || kByToken) {
            return 1;
        } else {
            const auto* all = static_cast<const float*>(scale.data);
            const float own = all ? load_uniform(all + job_.kv_head * scale.head_stride) : 1;
            return ck::bit_cast<float>(scalar(ck::bit_cast<int>(own * Widener::kFactor)));
        }
    }

    const GatherArgs& args_;
    const GatherJob& job_;
    const ScoreLoader<C, StoredChannels<C>> loader_;
    const TokenRows<float> scales_;
    const float key_factor_;
};

} // namespace sparge::attention
