// All the launches of a kind of call. It is built once, and then queued with each call's memory.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "host/launcher.hpp"

namespace sparge::host {

using NamedStages = std::vector<std::pair<std::string, std::shared_ptr<Kernel>>>;

// The kernels ahead of attention, in order.
class Stages {
public:
    explicit Stages(const NamedStages& stages) {
        for (const auto& [name, kernel] : stages) {
            stages_.emplace_back(stage_named(name), kernel);
        }
    }

    void launch(const Launcher& launcher) const {
        for (const auto& [stage, kernel] : stages_) {
            (launcher.*stage)(*kernel);
        }
    }

private:
    using Stage = void (Launcher::*)(const Kernel&) const;

    static Stage stage_named(const std::string& name) {
        static const std::map<std::string, Stage> stages{
            {"key_bits", &Launcher::key_bits},
            {"k_pool", &Launcher::k_pool},
            {"k_mean", &Launcher::k_mean},
            {"k_stats", &Launcher::k_stats},
            {"v_amax", &Launcher::v_amax},
            {"v_scale", &Launcher::v_scale},
            {"v_quantise", &Launcher::v_quantise},
            {"mean_query", &Launcher::mean_query},
            {"groups", &Launcher::groups},
            {"group_k_quantise", &Launcher::group_k_quantise},
            {"group_v_quantise", &Launcher::group_v_quantise},
            {"probe", &Launcher::probe},
            {"block_map", &Launcher::block_map},
        };
        const auto found = stages.find(name);
        if (found == stages.end()) {
            throw std::invalid_argument("there is no stage called " + name);
        }
        return found->second;
    }

    std::vector<std::pair<Stage, std::shared_ptr<Kernel>>> stages_;
};

class Plan {
public:
    using Loaded = std::shared_ptr<Kernel>;
    using Strides = std::array<int64_t, 4>;
    // An attention kernel, the address of its list of query heads (0 for all), and their number.
    using HeadGroup = std::tuple<Loaded, Address, int32_t>;

    // `problem` has the most keys that a call may bring, and so sizes the workspace.
    // `row_order` is null unless the problem orders its rows.
    Plan(const Problem& problem, const Arguments& arguments, const NamedStages& stages,
         std::vector<HeadGroup> groups, Loaded row_order)
        : problem_(problem), arguments_(arguments), stages_(stages), groups_(std::move(groups)),
          row_order_(std::move(row_order)) {}

    // `window` is (min_offset, max_offset, diagonal).
    void launch(Address q, Address k, Address v, Address key_mask, Address block_mask, Address out,
                Address lse, Address workspace, Address stream, int32_t seq_k,
                const std::array<int32_t, 3>& window, const Strides& k_strides,
                const Strides& v_strides, int64_t key_mask_stride, const LutAddresses& lut) const {
        if (seq_k > problem_.seq_k) {
            throw std::invalid_argument("the plan's workspace is for at most " +
                                        std::to_string(problem_.seq_k) + " keys");
        }
        Problem problem = problem_;
        problem.seq_k = seq_k;
        Arguments call = arguments_;
        call.q.address = q;
        call.k.address = k;
        call.v.address = v;
        call.key_mask.address = key_mask;
        call.block_mask.address = block_mask;
        call.out.address = out;
        call.lut = lut;
        call.lse = lse;
        call.workspace = workspace;
        call.stream = stream;
        call.min_offset = window[0];
        call.max_offset = window[1];
        call.diagonal = window[2];
        // The strides that grow with the keys. Those of a single item or head stay 0.
        if (problem.batch > 1) {
            call.k.strides[0] = k_strides[0];
            call.v.strides[0] = v_strides[0];
            call.key_mask.strides[0] = key_mask_stride;
        }
        if (problem.heads_k > 1) {
            call.k.strides[1] = k_strides[1];
            call.v.strides[1] = v_strides[1];
        }

        const Launcher launcher(problem, call);
        stages_.launch(launcher);
        for (const auto& [kernel, head_remap, heads] : groups_) {
            if (row_order_) {
                launcher.row_order(*row_order_, head_remap, heads);
            }
            launcher.attention(*kernel, head_remap, heads);
        }
    }

private:
    Problem problem_;
    Arguments arguments_;
    Stages stages_;
    std::vector<HeadGroup> groups_;
    Loaded row_order_;
};

} // namespace sparge::host
