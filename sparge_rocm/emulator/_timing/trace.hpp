// What the replay is given. _parameters.py has the parameters' values, meanings and sources.
#pragma once

#include <cstdint>
#include <vector>

namespace sparge::timing {

using Time = int64_t;

struct Parameters {
    int mfma_issue, packed_gap, taken_branch, barrier, relaunch, scalar_latency, lds_latency,
        lds_queue, memory_queue, l1_lines, l1_latency, l2_line_cycles, l2_latency, miss_latency,
        jitter, miss_percent, miss_run_lines;
};

enum class Kind : int32_t {
    mfma, // first: cycles, as for the next three; second: those of its issue beyond mfma_issue
    vector,
    transcendental,
    packed,
    scalar,
    scalar_load,
    branch,
    nop,  // first: cycles
    wait, // first: vmcnt; second: lgkmcnt
    barrier,
    priority, // first: the level
    lds,      // first: cycles on the bus to LDS; second: on the bus back
    memory,   // first: whether it also counts in lgkmcnt; second: whether it bypasses the L1
};

// An instruction of the program.
struct Operation {
    Kind kind;
    int32_t first, second;
};

// One execution of it by one wave.
struct Step {
    int32_t operation;
    int32_t taken; // of a branch
    int32_t bank_cycles;
    int32_t lookup_cycles;
    int32_t first_line, lines;
};

// One workgroup.
struct Trace {
    const Operation* operations;
    int operation_count;
    std::vector<const Step*> bounds; // wave w runs from bounds[w] to bounds[w + 1]
    const int64_t* lines;

    int waves() const { return int(bounds.size()) - 1; }
};

} // namespace sparge::timing
