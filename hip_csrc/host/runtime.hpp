// The few HIP entry points that launching needs. They are handed in as addresses, because linking a
// runtime would risk a second copy in the process, which rejects the streams of the first.
#pragma once

#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <utility>

namespace sparge::host {

using Address = uintptr_t;

template <typename T>
T* pointer(Address address) {
    return reinterpret_cast<T*>(address);
}

struct HipError : std::runtime_error {
    using std::runtime_error::runtime_error;
};

struct Runtime {
    using Status = int; // hipError_t; 0 is success

    Status (*load_module)(void** module, const void* image);
    Status (*get_function)(void** function, void* module, const char* name);
    Status (*launch)(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                     unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                     void* stream, void** parameters, void** extra);
    Status (*unload_module)(void* module);
    const char* (*describe)(Status status);
    Status (*take_last_error)();

    explicit Runtime(const std::map<std::string, Address>& entry_points) {
        const auto bind = [&](auto*& function, const std::string& name) {
            const auto entry = entry_points.find(name);
            if (entry == entry_points.end() || entry->second == 0) {
                throw std::invalid_argument("entry_points has no address for " + name);
            }
            function = reinterpret_cast<decltype(+function)>(entry->second);
        };
        bind(load_module, "hipModuleLoadData");
        bind(get_function, "hipModuleGetFunction");
        bind(launch, "hipModuleLaunchKernel");
        bind(unload_module, "hipModuleUnload");
        bind(describe, "hipGetErrorString");
        bind(take_last_error, "hipGetLastError");
    }

    void check(Status status, const char* action, const std::string& kernel) const {
        if (status != 0) {
            take_last_error(); // from HIP 7 on it would stay, and torch's next launch would raise
                               // it
            const char* reason = describe(status);
            throw HipError("The HIP runtime could not " + (action + (" " + kernel)) + ": " +
                           (reason ? reason : "no reason given") + " (error " +
                           std::to_string(status) + ")");
        }
    }
};

// A kernel loaded on the device that was current at the time. It stays loaded for the life of the
// process, as a captured graph may launch it at any time.
class Kernel {
public:
    // HIP counts the threads of a grid dimension in 32 bits.
    static constexpr int64_t kMaxThreads = UINT32_MAX;

    Kernel(const Runtime& runtime, std::string code_object, std::string name)
        : runtime_(runtime), code_object_(std::move(code_object)), name_(std::move(name)) {
        void* module = nullptr;
        runtime_.check(runtime_.load_module(&module, code_object_.data()), "load", name_);
        const auto status = runtime_.get_function(&function_, module, name_.c_str());
        if (status != 0) {
            runtime_.unload_module(module);
        }
        runtime_.check(status, "find", name_);
    }

    Kernel(const Kernel&) = delete;
    Kernel& operator=(const Kernel&) = delete;

    // The runtime copies `args` before it returns.
    template <typename Args>
    void launch(Args args, int64_t workgroups, int32_t threads, Address stream) const {
        if (workgroups < 1 || workgroups > kMaxThreads / threads) {
            throw std::invalid_argument(name_ + " cannot run " + std::to_string(workgroups) +
                                        " workgroups: a grid holds 1 to " +
                                        std::to_string(kMaxThreads / threads));
        }
        void* parameters[] = {&args};
        runtime_.check(runtime_.launch(function_, workgroups, 1, 1, threads, 1, 1, 0,
                                       pointer<void>(stream), parameters, nullptr),
                       "launch", name_);
    }

private:
    Runtime runtime_;
    std::string code_object_; // the runtime may go on reading it after loading
    std::string name_;
    void* function_ = nullptr;
};

} // namespace sparge::host
