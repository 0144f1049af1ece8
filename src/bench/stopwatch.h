#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "bench/workload.h"
#include "compiler/options.h"
#include "runtime/device.h"
#include "trace/timeline.h"

namespace headrace::bench {

/// Runs the programs of workloads on one device. A buffer is kept until another of its name is needed.
/// Methods throw Interrupted once `interrupted` returns true.
class Stopwatch {
 public:
  explicit Stopwatch(Device& device, std::function<bool()> interrupted = {})
      : device_(device), interrupted_(std::move(interrupted)) {}

  Device& device() const { return device_; }

  /// For a compile that is interrupted as the methods are.
  CompileOptions compile_options(const Costs& costs) const;

  /// The workload's inputs and outputs, as they are before a first step.
  const Bindings& bind(const Workload& work);

  /// Nanoseconds a step by the host's clock: the median of a few launches of about `launch_ns` each.
  double time(Executable& executable, double launch_ns = 40e6);
  /// Likewise, once the work has gone on for as long as a card takes to settle at its power limit.
  double time_sustained(Executable& executable);
  double time(const Workload& work, const Program& program);

  /// A step in the middle of a launch.
  std::unique_ptr<trace::Timeline> trace(const Workload& work, const Program& program);

  void run(Executable& executable, uint32_t steps);
  /// Waits for what has been launched.
  void finish(Executable& executable);

 private:
  Device& device_;
  std::function<bool()> interrupted_;
  Bindings buffers_;
};

}  // namespace headrace::bench
