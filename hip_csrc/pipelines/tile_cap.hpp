// Soft-capping of a wave's products, in pieces that fit behind the MFMAs.
#pragma once

#include "pipelines/config.hpp"
#include "pipelines/interleave.hpp"
#include "pipelines/panel_gemm.hpp"
#include "pipelines/softcap.hpp"

namespace sparge::attention {

// Most panels hold only small products, which need no exponential. Any other is capped all at
// once, and the steps that follow then leave it as it is.
template <class C>
class TileCap {
public:
    CK_TILE_DEVICE explicit TileCap(Softcap softcap) : softcap_(softcap) {}

    // Elements Begin .. End - 1, which come in order.
    template <int Begin, int End, class Products>
    CK_TILE_DEVICE void apply(Products (&panels)[C::kKeyPanels]) {
        if constexpr (C::kCapped) {
#pragma unroll
            for (int element = Begin; element < End; ++element) {
                auto& panel = panels[element / kPerLane];
                const int i = element % kPerLane;
                if (i == 0) {
                    start(panel);
                }
                panel.set(i, cap_small(panel[i], remaining_));
            }
        }
    }

private:
    template <class Products>
    CK_TILE_DEVICE void start(Products& panel) {
        float largest = __builtin_fabsf(panel[0]);
#pragma unroll
        for (int i = 1; i < kPerLane; ++i) {
            largest = __builtin_fmaxf(largest, __builtin_fabsf(panel[i]));
        }
        remaining_ = softcap_;
        if (__builtin_expect(any_lane(!is_small(largest, softcap_)), 0)) {
            Softcap softcap = softcap_;
            if constexpr (kRecomputes<C>) { // what follows from these is then not kept
                asm volatile("" : "+s"(softcap.ceiling), "+s"(softcap.inverse));
            }
            panel.update([&](float x, int i) {
                if (i % 2 == 0) {
                    keep_order(); // or all are under way at once, and run out of registers
                }
                return cap(x, softcap);
            });
            remaining_.inverse = 0;
        }
    }

    Softcap softcap_;
    Softcap remaining_; // for the current panel
};

} // namespace sparge::attention
