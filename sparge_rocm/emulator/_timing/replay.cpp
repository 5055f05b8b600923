// The module `_replay`. Its caller is _workgroup.py, which builds arrays that fit together.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "compute_unit.hpp"

namespace py = pybind11;
using namespace sparge::timing;

namespace {

template <typename T>
using Array = py::array_t<T, py::array::c_style>;

Parameters read_parameters(const py::object& source) {
    Parameters parameters{};
#define SPARGE_READ(name) parameters.name = source.attr(#name).cast<int>()
    SPARGE_READ(mfma_issue);
    SPARGE_READ(packed_gap);
    SPARGE_READ(taken_branch);
    SPARGE_READ(barrier);
    SPARGE_READ(relaunch);
    SPARGE_READ(scalar_latency);
    SPARGE_READ(lds_latency);
    SPARGE_READ(lds_queue);
    SPARGE_READ(memory_queue);
    SPARGE_READ(l1_lines);
    SPARGE_READ(l1_latency);
    SPARGE_READ(l2_line_cycles);
    SPARGE_READ(l2_latency);
    SPARGE_READ(miss_latency);
    SPARGE_READ(jitter);
    SPARGE_READ(miss_percent);
    SPARGE_READ(miss_run_lines);
#undef SPARGE_READ
    return parameters;
}

// Returns a row for each operation, with the fields of its Tally.
Array<double> replay(const py::object& settings, const Array<int32_t>& operations,
                     const Array<int32_t>& steps, const std::vector<int64_t>& wave_lengths,
                     const Array<int64_t>& lines, int resident) {
    Trace trace{reinterpret_cast<const Operation*>(operations.data()),
                int(operations.shape(0)),
                {reinterpret_cast<const Step*>(steps.data())},
                lines.data()};
    for (const int64_t length : wave_lengths) {
        trace.bounds.push_back(trace.bounds.back() + length);
    }
    const Parameters parameters = read_parameters(settings);
    ComputeUnit unit(parameters, trace, resident);
    const std::vector<Tally>& tallies = unit.measure();
    return Array<double>({tallies.size(), sizeof(Tally) / sizeof(double)}, &tallies[0].issued);
}

} // namespace

PYBIND11_MODULE(_replay, module) { module.def("replay", &replay); }
