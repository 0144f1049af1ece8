// A program on a CPU device of its own, with a thread beside it for each core's executor.
#include <algorithm>
#include <atomic>

#include "async/companion.h"
#include "async/threads.h"
#include "headrace/error.h"
#include "runtime/cpu/buffer.h"
#include "runtime/cpu/device.h"
#include "runtime/cpu/executable.h"
#include "runtime/cpu_count.h"

namespace headrace::async::detail {
namespace {

class ThreadsCompanion final : public ParsedCompanion {
 public:
  ThreadsCompanion(const Options& options, std::string_view text, Entry entry)
      : ParsedCompanion(text), entry_(entry), device_(open_cpu_device(std::min(executors(), usable_cpus()))) {
    Bindings bindings;
    for (const TensorDecl& tensor : program_.tensors) {
      if (tensor.role != Role::kInput && tensor.role != Role::kOutput) continue;
      const auto& buffer = bindings[tensor.name] = device_->allocate(tensor.layout, Residence::kDevice);
      tensors_[tensor.name] = {dynamic_cast<cpu::HostBuffer&>(*buffer).data(), tensor.layout.bytes()};
    }
    executable_ = device_->load(program_, bindings, {.deadline = options.deadline});
  }

  std::string run(const Plan& plan, uint32_t steps) override {
    executable_->launch(steps);
    std::string report = follow(plan);
    return report.empty() && has_failed(plan) ? executable_->cancel() : report;
  }

 private:
  static bool has_failed(const Plan& plan) { return std::atomic_ref(plan.status->ending) > Ending::kDone; }

  /// Runs the tasks to their end, and waits for the program unless either fails. Returns its report.
  std::string follow(const Plan& plan) {
    const ExecutorThreads threads(plan, entry_);
    try {
      while (!executable_->wait(executable_->launched(), std::chrono::milliseconds(1)) && !has_failed(plan)) {
      }
    } catch (const DeviceError& error) {
      abandon(plan);
      return error.what();
    }
    return {};
  }

  void* counter_at(uint32_t dependency, uint32_t plane) const override {
    return &dynamic_cast<cpu::HostExecutable&>(*executable_).counter(dependency, plane);
  }

  Entry entry_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Executable> executable_;
};

}  // namespace

std::unique_ptr<Companion> load_beside_threads(Host& host, std::string_view text, Entry entry) {
  return std::make_unique<ThreadsCompanion>(host.options(), text, entry);
}

}  // namespace headrace::async::detail
