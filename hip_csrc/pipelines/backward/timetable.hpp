// Behind which MFMA each piece of a slab's arithmetic runs.
#pragma once

#include "pipelines/backward/config.hpp"

namespace sparge::attention::backward {

enum class Task { exponent, power, round_weights, gradient, round_gradients };

// A wave issues one instruction every four cycles, so seven fit behind an MFMA, and an exponential
// counts as four. Every other step also reads a fragment and waits for one. Pieces go in order,
// each as early as it can. Where they are too many, all steps take the same excess.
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
        fit(&Timetable::place_weights, C::kWeightsBy);
        fit(&Timetable::place_gradients, C::kDX);
    }

    constexpr int done_before(int step) const {
        int done = 0;
        while (done < count && pieces[done].step < step) {
            ++done;
        }
        return done;
    }

private:
    static constexpr int kLatency = 2; // steps from a product's end to its results

    constexpr void fit(void (Timetable::*place_all)(int), int deadline) {
        const Timetable before = *this;
        for (int excess = 0; excess == 0 || step_ >= deadline; ++excess) {
            *this = before;
            excess_ = excess;
            (this->*place_all)(deadline - 1);
        }
    }

    constexpr void place_weights(int last_step) {
        const int ready = ck::min(C::kDWeights + kLatency, last_step);
        for (int cell = 0; cell < kPerLane; ++cell) {
            place(Task::exponent, cell, 1 + C::kByKey + (C::kCapped ? 8 : 0), ready);
            if (C::kByKey && cell % 2 == 0 && cell > 0) { // not straight after its exponential
                place(Task::round_weights, cell - 2, 2);
            }
            place(Task::power, cell, 4 + C::kCapped);
        }
        if (C::kByKey) {
            place(Task::round_weights, kPerLane - 2, 2);
        }
    }

    constexpr void place_gradients(int last_step) {
        for (int cell = 0; cell < kPerLane; ++cell) {
            place(Task::gradient, cell, 2 + C::kLean, ck::min(C::kDY + kLatency, last_step));
            if (cell % 2 == 1) {
                place(Task::round_gradients, cell - 1, 2);
            }
        }
    }

    constexpr void place(Task task, int cell, int cost, int earliest = 0) {
        const int room = (step_ % 2 ? 7 : 5) + excess_;
        if (step_ < earliest || used_ + cost > room) {
            step_ = ck::max(step_ + 1, earliest);
            used_ = 0;
        }
        used_ += cost;
        pieces[count++] = {task, cell, step_};
    }

    int step_ = 0, used_ = 0, excess_ = 0;
};

} // namespace sparge::attention::backward
