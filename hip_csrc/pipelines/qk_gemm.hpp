// The product of Q and K, a stage at a time.
#pragma once

#include "pipelines/kv_loaders.hpp"

namespace sparge::attention {

template <class C>
using QkGemm = PanelGemm<typename C::QkElement, C::kWaves>;

// Adds what stage N of K contributes to a tile's Q K^T.
template <class C, int N>
CK_TILE_DEVICE void qk_gemm(typename QkGemm<C>::C (&products)[kKeyPanels],
                            const typename QkGemm<C>::A (&queries)[C::kChannelPanels],
                            LdsByte* keys) {
    using Keys = KeyLoader<C>;
#pragma unroll
    for (int i = 0; i < Keys::kStagePanels; ++i) {
        const PanelIndex at = Keys::panel(N, i);
        QkGemm<C>::accumulate(products[at.keys], queries[at.channels], keys, i);
    }
    QkGemm<C>::template read_ahead<Keys::kStagePanels>();
}

} // namespace sparge::attention
