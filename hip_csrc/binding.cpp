// sparge_rocm._C: workspace sizing and plans of launches. sparge_rocm/_C.pyi gives the types.
#include <algorithm>
#include <vector>

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "host/backward_binding.hpp"
#include "host/gather_binding.hpp"
#include "host/plan.hpp"
#include "host/varlen_binding.hpp"

namespace py = pybind11;
using namespace py::literals;
using namespace sparge::host;

namespace {

// The runtime may block, and other Python threads need not wait for it.
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void bind_runtime(py::module_& module) {
    py::register_exception<HipError>(module, "HipError", PyExc_RuntimeError);
    py::class_<Runtime>(module, "Runtime")
        .def(py::init<const std::map<std::string, Address>&>(), "entry_points"_a);
    py::class_<Kernel, Plan::Loaded>(module, "Kernel")
        .def(py::init<const Runtime&, std::string, std::string>(), "runtime"_a, "code_object"_a,
             "name"_a);
}

Layout workspace_layout(Problem problem, int32_t seq_k) {
    problem.seq_k = seq_k;
    Layout layout;
    Workspace(problem, 0, &layout);
    return layout;
}

void bind_problem(py::module_& module) {
    py::class_<Problem>(module, "Problem")
        .def(py::init())
        .def_readwrite("batch", &Problem::batch)
        .def_readwrite("heads_q", &Problem::heads_q)
        .def_readwrite("heads_k", &Problem::heads_k)
        .def_readwrite("seq_q", &Problem::seq_q)
        .def_readwrite("seq_k", &Problem::seq_k)
        .def_readwrite("head_dim", &Problem::head_dim)
        .def_readwrite("block_m", &Problem::block_m)
        .def_readwrite("block_n", &Problem::block_n)
        .def_readwrite("ragged_blocks_q", &Problem::ragged_blocks_q)
        .def_readwrite("has_key_mask", &Problem::has_key_mask)
        .def_readwrite("selects", &Problem::selects)
        .def_readwrite("tests_similarity", &Problem::tests_similarity)
        .def_readwrite("probes", &Problem::probes)
        .def_readwrite("fills", &Problem::fills)
        .def_readwrite("tilts", &Problem::tilts)
        .def_readwrite("surveys", &Problem::surveys)
        .def_readwrite("spreads", &Problem::spreads)
        .def_readwrite("centres_k", &Problem::centres_k)
        .def_readwrite("builds_lut", &Problem::builds_lut)
        .def_readwrite("given_lut", &Problem::given_lut)
        .def_readwrite("int8_qk", &Problem::int8_qk)
        .def_readwrite("fp8_v", &Problem::fp8_v)
        .def_readwrite("orders_rows", &Problem::orders_rows)
        .def("workspace_bytes", [](const Problem& problem) { return Workspace(problem, 0).bytes; })
        .def("workspace_layout", &workspace_layout, "seq_k"_a);
}

View make_view(const std::vector<int64_t>& strides) {
    View view;
    if (strides.size() > view.strides.size()) {
        throw std::invalid_argument("a view has at most 4 strides");
    }
    std::copy(strides.begin(), strides.end(), view.strides.begin());
    return view;
}

void bind_arguments(py::module_& module) {
    py::class_<View>(module, "View").def(py::init(&make_view), "strides"_a);
    py::class_<Threshold>(module, "Threshold")
        .def(py::init<Address, float>(), "table"_a = 0, "value"_a = 0.0f);
    py::enum_<sparge::Rule>(module, "Rule")
        .value("topk", sparge::Rule::topk)
        .value("cdf", sparge::Rule::cdf)
        .value("fidelity", sparge::Rule::fidelity);
    py::class_<Arguments>(module, "Arguments")
        .def(py::init())
        .def_readwrite("q", &Arguments::q)
        .def_readwrite("k", &Arguments::k)
        .def_readwrite("v", &Arguments::v)
        .def_readwrite("out", &Arguments::out)
        .def_readwrite("key_mask", &Arguments::key_mask)
        .def_readwrite("block_mask", &Arguments::block_mask)
        .def_readwrite("lut_strides", &Arguments::lut_strides)
        .def_readwrite("xcds", &Arguments::xcds)
        .def_readwrite("scale", &Arguments::scale)
        .def_readwrite("softcap", &Arguments::softcap)
        .def_readwrite("mean_query_scale", &Arguments::mean_query_scale)
        .def_readwrite("causal", &Arguments::causal)
        .def_readwrite("rule", &Arguments::rule)
        .def_readwrite("attention_sink", &Arguments::attention_sink)
        .def_readwrite("keep_diagonal", &Arguments::keep_diagonal)
        .def_readwrite("round_up", &Arguments::round_up)
        .def_readwrite("threshold", &Arguments::threshold)
        .def_readwrite("sim_threshold", &Arguments::sim_threshold)
        .def_readwrite("pv_threshold", &Arguments::pv_threshold)
        .def_readwrite("dense_tokens", &Arguments::dense_tokens)
        .def_readwrite("dense_spans", &Arguments::dense_spans)
        .def_readwrite("exact_rows", &Arguments::exact_rows)
        .def_readwrite("least_kept", &Arguments::least_kept);
}

void bind_plan(py::module_& module) {
    py::class_<Plan>(module, "Plan")
        .def(py::init<const Problem&, const Arguments&, const NamedStages&,
                      std::vector<Plan::HeadGroup>, Plan::Loaded>())
        .def("launch", &Plan::launch, WithoutGil());
}

} // namespace

PYBIND11_MODULE(_C, module) {
    module.doc() = "Workspace sizing and plans of launches of the CK back end.";
    module.attr("MAX_TOKEN_STRIDE") = sparge::kMaxTokenStride;
    module.attr("MAX_THREADS") = Kernel::kMaxThreads;
    bind_runtime(module);
    bind_problem(module);
    bind_arguments(module);
    bind_plan(module);
    bind_varlen(module);
    bind_gather(module);
    bind_backward(module);
}
