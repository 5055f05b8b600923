// LDS and the vector caches of one compute unit. Both serve requests in order of arrival, so the
// time at which one ends is known when it is issued.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <random>
#include <unordered_map>

#include "trace.hpp"

namespace sparge::timing {

// Something that does one job at a time.
class Resource {
public:
    // Returns when the job ends.
    Time take(Time earliest, int cycles) { return free_ = std::max(free_, earliest) + cycles; }

private:
    Time free_ = 0;
};

// Requests that end in the order in which they were made.
class Outstanding {
public:
    void add(Time end) { ends_.push_back(ends_.empty() ? end : std::max(end, ends_.back())); }

    int at(Time now) {
        while (!ends_.empty() && ends_.front() <= now) {
            ends_.pop_front();
        }
        return int(ends_.size());
    }

private:
    std::deque<Time> ends_;
};

class Lds {
public:
    explicit Lds(const Parameters& parameters) : parameters_(parameters) {}

    bool accepts(int simd, Time now) { return bus_of(simd).queue.at(now) < parameters_.lds_queue; }

    Time serve(int simd, const Operation& operation, const Step& step, Time now) {
        Bus& bus = bus_of(simd);
        const int in_banks = step.bank_cycles;
        const Time served = banks_.take(bus.out.take(now, operation.first), in_banks);
        // The first lanes' data leaves while the banks still serve the others.
        const Time back =
            bus.back.take(served - std::min(in_banks, operation.second), operation.second);
        bus.queue.add(back);
        return back + parameters_.lds_latency;
    }

    // A load to LDS takes the banks when it is issued, which keeps them in order of arrival.
    void fill(const Step& step, Time now) { banks_.take(now, step.bank_cycles); }

private:
    struct Bus {
        Resource out, back;
        Outstanding queue;
    };

    Bus& bus_of(int simd) { return buses_[simd / 2]; }

    const Parameters& parameters_;
    Bus buses_[2];
    Resource banks_;
};

// The L1 is simulated, first in first out, and workgroups share none of its lines. The L2 is only
// a chance of missing.
class Caches {
public:
    Caches(const Parameters& parameters, const int64_t* lines)
        : parameters_(parameters), lines_(lines) {}

    bool accepts(Time now) { return queue_.at(now) < parameters_.memory_queue; }

    Time serve(uint64_t workgroup, const Step& step, bool bypass_l1, Time now) {
        const Time looked_up = addresses_.take(now, step.lookup_cycles);
        queue_.add(looked_up);
        returned_ = std::max(looked_up + parameters_.l1_latency, returned_ + step.lookup_cycles);
        for (int i = 0; i < step.lines; ++i) {
            const uint64_t line = workgroup << kLineBits | lines_[step.first_line + i];
            const Time arrival = bypass_l1 ? from_l2(line, looked_up) : from_l1(line, looked_up);
            returned_ = std::max(returned_, arrival);
        }
        return returned_;
    }

private:
    static constexpr int kLineBits = 48;

    Time from_l1(uint64_t line, Time now) {
        const auto [entry, is_new] = arrivals_.try_emplace(line);
        if (is_new) {
            entry->second = from_l2(line, now);
            resident_.push_back(line);
            if (int(resident_.size()) > parameters_.l1_lines) {
                arrivals_.erase(resident_.front());
                resident_.pop_front();
            }
        }
        return entry->second;
    }

    Time from_l2(uint64_t line, Time now) {
        const int draw = scramble(line / parameters_.miss_run_lines) % 100;
        const int latency =
            draw < parameters_.miss_percent ? parameters_.miss_latency : parameters_.l2_latency;
        return l2_.take(now, parameters_.l2_line_cycles) + latency + random_() % parameters_.jitter;
    }

    static uint64_t scramble(uint64_t bits) {
        for (int round = 0; round < 2; ++round) {
            bits = (bits ^ bits >> 32) * 0x9E3779B97F4A7C15; // 2^64 over the golden ratio
        }
        return bits >> 32;
    }

    const Parameters& parameters_;
    const int64_t* lines_;
    Resource addresses_, l2_;
    Outstanding queue_;
    Time returned_ = 0;
    std::unordered_map<uint64_t, Time> arrivals_;
    std::deque<uint64_t> resident_;
    std::mt19937 random_;
};

} // namespace sparge::timing
