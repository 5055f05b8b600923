// The gather kernels' part of sparge_rocm._C.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "host/gather.hpp"

namespace sparge::host {

inline void bind_gather(pybind11::module_& module) {
    namespace py = pybind11;
    using Strides = std::array<int64_t, 3>;

    module.attr("MAX_LIST_KEYS") = kMaxListKeys;
    module.attr("MAX_SPLITS") = kMaxSplits;
    py::class_<KeyIndex>(module, "KeyIndex")
        .def_readwrite("batch_stride", &KeyIndex::batch_stride)
        .def_readwrite("group_stride", &KeyIndex::group_stride)
        .def_readwrite("head_stride", &KeyIndex::head_stride)
        .def_readwrite("entry_bytes", &KeyIndex::entry_bytes)
        .def_readwrite("width", &KeyIndex::width)
        .def_readwrite("num_groups", &KeyIndex::num_groups)
        .def_readwrite("group_size", &KeyIndex::group_size)
        .def_readwrite("run_length", &KeyIndex::run_length);
    py::class_<GatherArgs>(module, "GatherArgs")
        .def(py::init([](const std::array<Strides, 9>& strides, double scale, double softcap) {
            GatherArgs args{};
            auto own = strides.begin();
            for (auto* x : {&args.q, &args.k, &args.v, &args.q_pe, &args.k_pe, &args.k_scale,
                            &args.v_scale, &args.out, &args.lse}) {
                const auto [batch, head, token] = *own++;
                *x = {nullptr, batch, head, token};
            }
            args.scale = scale;
            args.softcap = softcap > 0 ? Softcap::of(softcap, scale) : Softcap{};
            return args;
        }))
        .def_readonly("index", &GatherArgs::index)
        .def_readwrite("batch", &GatherArgs::batch)
        .def_readwrite("heads_k", &GatherArgs::heads_k)
        .def_readwrite("group", &GatherArgs::group)
        .def_readwrite("seq_q", &GatherArgs::seq_q)
        .def_readwrite("dim", &GatherArgs::dim)
        .def_readwrite("pe_dim", &GatherArgs::pe_dim)
        .def_readwrite("value_dim", &GatherArgs::value_dim)
        .def_readwrite("tile_rows", &GatherArgs::tile_rows)
        .def_readwrite("tiles", &GatherArgs::tiles)
        .def_readwrite("splits", &GatherArgs::splits)
        .def_readwrite("xcds", &GatherArgs::xcds);
    py::class_<GatherPlan>(module, "GatherPlan")
        .def(py::init<const GatherArgs&, GatherPlan::Loaded, int32_t, GatherPlan::Loaded>())
        .def("launch", &GatherPlan::launch, py::call_guard<py::gil_scoped_release>());
}

} // namespace sparge::host
