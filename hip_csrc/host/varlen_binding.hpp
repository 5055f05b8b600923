// The ragged batch's part of sparge_rocm._C.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "host/varlen.hpp"

namespace sparge::host {

inline void bind_varlen(pybind11::module_& module) {
    namespace py = pybind11;
    using Loaded = VarlenPlan::Loaded;

    py::class_<BreakEven>(module, "BreakEven").def(py::init<int64_t, int64_t, int64_t>());
    py::class_<VarlenProblem>(module, "VarlenProblem")
        .def(py::init())
        .def_readwrite("longest", &VarlenProblem::longest)
        .def_readwrite("break_even", &VarlenProblem::break_even)
        .def_readwrite("batch", &VarlenProblem::batch)
        .def_readwrite("tokens", &VarlenProblem::tokens)
        .def_readwrite("blocks_q", &VarlenProblem::blocks_q)
        .def_readwrite("left", &VarlenProblem::left)
        .def_readwrite("right", &VarlenProblem::right)
        .def_readwrite("pages", &VarlenProblem::pages)
        .def_readwrite("page_size", &VarlenProblem::page_size)
        .def_readwrite("packed_keys", &VarlenProblem::packed_keys)
        .def_readwrite("cache_format", &VarlenProblem::cache_format)
        .def_readwrite("table_stride", &VarlenProblem::table_stride)
        .def_readwrite("scale_strides", &VarlenProblem::scale_strides)
        .def_readwrite("orders_rows", &VarlenProblem::orders_rows)
        .def("most_splits", &VarlenProblem::most_splits)
        .def("workgroups", &VarlenProblem::workgroups)
        .def("workspace_bytes",
             [](const VarlenProblem& problem) { return VarlenWorkspace(problem, 0).bytes; })
        .def("workspace_layout", [](const VarlenProblem& problem) {
            Layout layout;
            VarlenWorkspace(problem, 0, &layout);
            return layout;
        });
    py::class_<VarlenPlan>(module, "VarlenPlan")
        .def(py::init<const VarlenProblem&, const Arguments&, const NamedStages&, Loaded, Loaded,
                      Loaded, Loaded>())
        .def("launch", &VarlenPlan::launch, py::call_guard<py::gil_scoped_release>());
}

} // namespace sparge::host
