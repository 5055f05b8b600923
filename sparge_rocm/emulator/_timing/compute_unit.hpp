// One compute unit, cycle by cycle, running copies of one workgroup without end.
//
// The four SIMDs take turns. In its turn a SIMD issues at most one instruction of each wave and one
// to each port, by priority and then by age.
#pragma once

#include <algorithm>
#include <cstdint>
#include <random>
#include <vector>

#include "memory_system.hpp"
#include "trace.hpp"

namespace sparge::timing {

// Why a matrix pipe is idle.
enum Cause { kVector, kTranscendental, kPacked, kLds, kMemory, kBarrier, kIssue, kCauses };

// What one instruction of the program did while the unit was measured.
struct Tally {
    double issued = 0;
    double held = 0;              // cycles from a wave's reaching it to its reaching the next
    double stalled[kCauses] = {}; // cycles of a SIMD's idle matrix pipe that it is blamed for
};

class ComputeUnit {
public:
    ComputeUnit(const Parameters& parameters, const Trace& trace, int resident)
        : parameters_(parameters), trace_(trace), waves_(resident * trace.waves()),
          groups_(resident), tallies_(trace.operation_count), lds_(parameters),
          caches_(parameters, trace.lines) {
        for (size_t i = 0; i < waves_.size(); ++i) {
            simds_[i % kSimds].waves.push_back(&waves_[i]);
        }
        // Workgroups that start together stay in step, which those of a long launch are not.
        const Time spread = kSimds * (trace.bounds[1] - trace.bounds[0]);
        for (int group = 0; group < resident; ++group) {
            launch(group, group ? random_() % spread : 0);
        }
    }

    // Lets one round of workgroups pass, and then measures whole rounds.
    const std::vector<Tally>& measure() {
        run_round();
        std::fill(tallies_.begin(), tallies_.end(), Tally{});
        const Time start = now_;
        for (int round = 0; round < kFewestRounds || now_ - start < kFewestCycles; ++round) {
            run_round();
        }
        return tallies_;
    }

private:
    static constexpr int kSimds = 4;
    static constexpr int kMostVmcnt = 63, kMostLgkmcnt = 15;
    static constexpr int kFewestRounds = 6;
    static constexpr Time kFewestCycles = 200'000;

    enum Port { kNoPort = 0, kVectorPort = 1, kScalarPort = 2, kLdsPort = 4, kMemoryPort = 8 };

    struct Blame {
        int operation;
        Cause cause;
    };

    struct Wave {
        const Step *next = nullptr, *end = nullptr;
        int group = 0, priority = 0;
        int64_t age = 0; // lower is older
        Time ready = 0;
        bool at_barrier = false;
        Blame blame{};
        Outstanding vmcnt, lgkmcnt;
    };

    struct Simd {
        std::vector<Wave*> waves; // in the order in which they may issue
        bool reorder = true;
        Time vector_free = 0, matrix_free = 0, packed_free = 0;
        Blame vector_user{};
    };

    struct Group {
        int64_t serial = 0;
        int running = 0, at_barrier = 0;
    };

    void launch(int group, Time start) {
        groups_[group] = {++launched_, trace_.waves(), 0};
        for (int i = 0; i < trace_.waves(); ++i) {
            Wave& wave = waves_[group * trace_.waves() + i] = Wave{};
            wave.next = trace_.bounds[i];
            wave.end = trace_.bounds[i + 1];
            wave.group = group;
            wave.age = launched_ * trace_.waves() + i;
            wave.ready = start;
            wave.blame = {wave.next->operation, kIssue};
        }
        for (Simd& simd : simds_) {
            simd.reorder = true;
        }
    }

    void run_round() {
        for (const int64_t goal = launched_ + groups_.size(); launched_ < goal; ++now_) {
            take_turn(now_ % kSimds);
        }
    }

    void take_turn(int index) {
        Simd& simd = simds_[index];
        if (simd.reorder) {
            simd.reorder = false;
            std::sort(simd.waves.begin(), simd.waves.end(), [](const Wave* a, const Wave* b) {
                return a->priority != b->priority ? a->priority > b->priority : a->age < b->age;
            });
        }
        int ports = kNoPort;
        for (Wave* wave : simd.waves) {
            if (wave->next != wave->end && !wave->at_barrier && wave->ready <= now_) {
                advance(*wave, index, ports);
            }
            tallies_[wave->blame.operation].held += kSimds;
        }
        if (simd.matrix_free <= now_) {
            blame_idle_turn(simd);
        }
    }

    // If the vector unit is idle too, the waves share the blame.
    void blame_idle_turn(const Simd& simd) {
        const auto charge = [&](Blame blame, double cycles) {
            tallies_[blame.operation].stalled[blame.cause] += cycles;
        };
        if (simd.vector_free > now_) {
            charge(simd.vector_user, kSimds);
        } else if (simd.waves.empty()) {
            charge({trace_.bounds[0]->operation, kIssue}, kSimds);
        } else {
            for (const Wave* wave : simd.waves) {
                charge(wave->blame, double(kSimds) / simd.waves.size());
            }
        }
    }

    void advance(Wave& wave, int simd, int& ports) {
        const Step& step = *wave.next;
        const Operation& operation = trace_.operations[step.operation];
        const Port port = port_of(operation.kind);
        wave.blame = {step.operation, kIssue};
        if (ports & port || !can_issue(wave, simd, operation)) {
            return;
        }
        ports |= port;
        issue(wave, simd, operation, step);
        ++tallies_[step.operation].issued;
        if (++wave.next == wave.end && --groups_[wave.group].running == 0) {
            launch(wave.group, now_ + parameters_.relaunch);
        }
    }

    static Port port_of(Kind kind) {
        switch (kind) {
        case Kind::mfma:
        case Kind::vector:
        case Kind::transcendental:
        case Kind::packed:
            return kVectorPort;
        case Kind::scalar:
        case Kind::scalar_load:
            return kScalarPort;
        case Kind::lds:
            return kLdsPort;
        case Kind::memory:
            return kMemoryPort;
        default:
            return kNoPort;
        }
    }

    bool can_issue(Wave& wave, int index, const Operation& operation) {
        const Simd& simd = simds_[index];
        const auto need = [&](bool condition, Cause otherwise) {
            wave.blame.cause = condition ? kIssue : otherwise;
            return condition;
        };
        switch (operation.kind) {
        case Kind::mfma:
            return simd.vector_free <= now_ && simd.matrix_free <= now_;
        case Kind::vector:
        case Kind::transcendental:
            return simd.vector_free <= now_;
        case Kind::packed:
            return need(std::max(simd.vector_free, simd.packed_free) <= now_, kPacked);
        case Kind::wait:
            return need(wave.vmcnt.at(now_) <= operation.first, kMemory) &&
                   need(wave.lgkmcnt.at(now_) <= operation.second, kLds);
        case Kind::lds:
            return need(wave.lgkmcnt.at(now_) < kMostLgkmcnt && lds_.accepts(index, now_), kLds);
        case Kind::memory:
            return need(wave.vmcnt.at(now_) < kMostVmcnt && caches_.accepts(now_), kMemory);
        default:
            return true;
        }
    }

    void issue(Wave& wave, int index, const Operation& operation, const Step& step) {
        Simd& simd = simds_[index];
        const auto use_vector_unit = [&](int cycles, Cause cause) {
            wave.ready = simd.vector_free = now_ + cycles;
            simd.vector_user = {step.operation, cause};
        };
        switch (operation.kind) {
        case Kind::mfma:
            use_vector_unit(parameters_.mfma_issue + operation.second, kVector);
            simd.matrix_free = now_ + operation.first;
            simd.packed_free = simd.matrix_free + parameters_.packed_gap;
            break;
        case Kind::vector:
            use_vector_unit(operation.first, kVector);
            break;
        case Kind::transcendental:
            use_vector_unit(operation.first, kTranscendental);
            break;
        case Kind::packed:
            use_vector_unit(operation.first, kPacked);
            break;
        case Kind::scalar_load:
            wave.lgkmcnt.add(now_ + parameters_.scalar_latency);
            break;
        case Kind::branch:
            wave.ready = now_ + (step.taken ? parameters_.taken_branch : 0);
            break;
        case Kind::nop:
            wave.ready = now_ + operation.first;
            break;
        case Kind::barrier:
            arrive(wave);
            break;
        case Kind::priority:
            wave.priority = operation.first;
            simd.reorder = true;
            break;
        case Kind::lds:
            wave.lgkmcnt.add(lds_.serve(index, operation, step, now_));
            break;
        case Kind::memory: {
            const Time end =
                caches_.serve(groups_[wave.group].serial, step, operation.second, now_);
            wave.vmcnt.add(end);
            if (operation.first) {
                wave.lgkmcnt.add(end);
            }
            lds_.fill(step, now_);
            break;
        }
        case Kind::scalar:
        case Kind::wait:
            break;
        }
    }

    void arrive(Wave& wave) {
        Group& group = groups_[wave.group];
        wave.at_barrier = true;
        wave.blame.cause = kBarrier;
        if (++group.at_barrier < group.running) {
            return;
        }
        group.at_barrier = 0;
        for (int i = 0; i < trace_.waves(); ++i) {
            Wave& member = waves_[wave.group * trace_.waves() + i];
            member.at_barrier = false;
            member.ready = now_ + parameters_.barrier;
        }
    }

    const Parameters& parameters_;
    const Trace& trace_;
    std::vector<Wave> waves_;
    std::vector<Group> groups_;
    std::vector<Tally> tallies_;
    Simd simds_[kSimds];
    Lds lds_;
    Caches caches_;
    std::mt19937 random_;
    Time now_ = 0;
    int64_t launched_ = 0;
};

} // namespace sparge::timing
