// Loads tiles of K or V whose keys may lie anywhere, for `KvPipeline`.
#pragma once

#include "pipelines/kv_loaders.hpp"
#include "pipelines/token_rows.hpp"

namespace sparge::attention {

// Walks a sequence of keys from its start, stage by stage. `tokens.token(position, key)` names the
// key at `position + key`, where `position` is a stage's first. Every token must exist, up to two
// tiles past the last that is multiplied. Lanes past the head's `dim` repeat its last channels.
template <class Landing, class Tokens>
class GatherLoader : public Landing {
    using T = typename Landing::Element;

    static constexpr int kStageKeys = Landing::kKeySpan * kPanel;
    static_assert(Landing::start_of(1).byte == 0, "a stage must hold whole keys");

public:
    static constexpr bool kDirect = false;

    CK_TILE_DEVICE GatherLoader(const AttentionOperand& operand, int batch, int head, int dim,
                                const Tokens& tokens)
        : Landing(threadIdx.x), tokens_(tokens), source_(operand, batch, head, own_channel(dim)) {
        look_up();
    }

    CK_TILE_DEVICE void seek(int /*block*/, int /*stage*/) {}

    // The tokens are looked up a stage ahead, so that no request waits for them.
    CK_TILE_DEVICE void request(typename Landing::Held& held, int part) {
        held.parts[part] = load_words<Landing::kWords>(source_[next_[part]]);
        if (part == Landing::kParts - 1) {
            position_ += kStageKeys;
            look_up();
        }
    }

private:
    static CK_TILE_DEVICE int own_channel(int dim) {
        constexpr int kLoaded = Landing::kWords * 4 / sizeof(T);
        return ck::min<int>(Landing::source(threadIdx.x, 0).byte / sizeof(T), dim - kLoaded);
    }

    CK_TILE_DEVICE void look_up() {
#pragma unroll
        for (int part = 0; part < Landing::kParts; ++part) {
            next_[part] = tokens_.token(position_, Landing::source(threadIdx.x, part).row);
        }
    }

    Tokens tokens_;
    TokenRows<T> source_;
    int position_ = 0;
    uint32_t next_[Landing::kParts];
};

} // namespace sparge::attention
