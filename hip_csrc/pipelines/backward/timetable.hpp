// Behind which MFMA each piece of a slab's arithmetic runs.
#pragma once

#include "pipelines/backward/config.hpp"

namespace sparge::attention::backward {

enum class Task { exponent, power, round_weights, gradient, round_gradients };

// A wave issues one instruction every four cycles, so seven fit behind an MFMA, and an exponential
// counts as four. Every other step also reads a fragment and waits for one. Pieces go in order,
// each as early as it can. Where they are too many, all steps take the same excess.
//
// On gfx950 only every other step has an MFMA. Six would fit behind it, but the SIMD's two waves
// hinder each other least where the pieces are spread thinly.
template <class C>
struct Timetable {
    struct Piece {
        Task task;
        int cell;
        int step;
    };

    Piece pieces[4 * kPerLane] = {};
    int count = 0;

    constexpr Timetable() {
        fit(&Timetable::place_weights, C::kWeightsBy, C::kWeightsGrace);
        fit(&Timetable::place_gradients, C::kDX, C::kGrace);
    }

    constexpr int done_before(int step) const {
        int done = 0;
        while (done < count && pieces[done].step < step) {
            ++done;
        }
        return done;
    }

private:
    static constexpr int kStride = kGfx950 ? 2 : 1; // steps from one MFMA to the next
    static constexpr int kLatency = 2;              // steps from a product's end to its results

    static constexpr int kExponentCost = 1 + (C::kByKey && !kGfx950) + (C::kCapped ? 8 : 0);
    static constexpr int kPowerCost = (kGfx950 ? 2 : 4) + C::kCapped;
    static constexpr int kGradientCost = (kGfx950 ? 1 : 2) + C::kLean;
    static constexpr int kRoundCost = kGfx950 ? 1 : 2;

    constexpr void fit(void (Timetable::*place_all)(Cells, int), int deadline, int grace) {
        for (int step = deadline; step <= deadline + grace; step += ck::max(grace, 1)) {
            const Timetable before = *this;
            for (int excess = 0; excess == 0 || step_ >= step; ++excess) {
                *this = before;
                excess_ = excess;
                (this->*place_all)(Cells::due(step, deadline, grace), step - kStride);
            }
        }
    }

    // A pair is not rounded straight after its exponential. On gfx950 it waits until it is due,
    // since its exact weights stay in their registers anyway.
    constexpr void place_weights(Cells cells, int last_step) {
        const int ready = ck::min(C::kDWeights + kLatency, last_step);
        int rounded = C::kByKey ? cells.begin : cells.end;
        for (int cell = cells.begin; cell < cells.end; ++cell) {
            place(Task::exponent, cell, kExponentCost, ready);
            if (!kGfx950 && cell == rounded + 2) {
                place(Task::round_weights, rounded, kRoundCost);
                rounded = cell;
            }
            place(Task::power, cell, kPowerCost);
        }
        for (; rounded < cells.end; rounded += 2) {
            place(Task::round_weights, rounded, kRoundCost, kGfx950 ? last_step - kStride : 0);
        }
    }

    constexpr void place_gradients(Cells cells, int last_step) {
        for (int cell = cells.begin; cell < cells.end; ++cell) {
            place(Task::gradient, cell, kGradientCost, ck::min(C::kDY + kLatency, last_step));
            if (cell % 2 == 1) {
                place(Task::round_gradients, cell - 1, kRoundCost);
            }
        }
    }

    constexpr void place(Task task, int cell, int cost, int earliest = 0) {
        const int room = (kGfx950 ? 3 : step_ % 2 ? 7 : 5) + excess_;
        if (step_ < earliest || used_ + cost > room) {
            step_ = ck::max(step_ + kStride, earliest);
            used_ = 0;
        }
        used_ += cost;
        pieces[count++] = {task, cell, step_};
    }

    int step_ = 0, used_ = 0, excess_ = 0;
};

} // namespace sparge::attention::backward
