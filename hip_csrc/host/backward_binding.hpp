// The backward pass's part of sparge_rocm._C.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "host/backward.hpp"

namespace sparge::host {

inline void bind_backward(pybind11::module_& module) {
    using namespace pybind11::literals;
    using I = int32_t;
    using Loaded = BackwardLauncher::Loaded;
    pybind11::class_<BackwardProblem>(module, "BackwardProblem")
        .def(pybind11::init<I, I, I, I, I, I, I, I, I, I, I, I, I, I, I, double, double>(),
             pybind11::kw_only(), "batch"_a, "heads_q"_a, "heads_k"_a, "seq_q"_a, "seq_k"_a,
             "head_dim"_a, "block_m"_a, "block_n"_a, "splits"_a, "min_offset"_a, "max_offset"_a,
             "lut_batch"_a, "lut_heads"_a, "least_keys"_a, "xcds"_a, "scale"_a, "softcap"_a);
    pybind11::class_<BackwardLauncher>(module, "BackwardLauncher")
        .def(pybind11::init<const BackwardProblem&, Loaded, Loaded, Loaded, Loaded, Loaded,
                            Loaded>(),
             "problem"_a, "row_terms"_a, "round_sums"_a, "keys"_a, "queries"_a,
             "merge_lists"_a = nullptr, "fused"_a = nullptr)
        .def("launch", &BackwardLauncher::launch,
             pybind11::call_guard<pybind11::gil_scoped_release>());
}

} // namespace sparge::host
