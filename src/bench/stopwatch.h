#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "bench/workload.h"
#include "compiler/options.h"
#include "runtime/device.h"
#include "trace/timeline.h"

namespace headrace::bench {

/// Nanoseconds a step by the host's clock, where `run(steps)` returns once that many steps are done. A run of
/// `probe_steps` finds how many steps take `run_ns`. The result is the median of five runs of that length,
/// after `warm_ups` more.
double median_step_ns(const std::function<void(uint32_t steps)>& run, double run_ns, uint32_t probe_steps,
                      uint32_t warm_ups = 0);

/// Runs the programs of workloads on one device. A buffer is kept until another of its name is needed.
/// Methods throw Interrupted once `interrupted` returns true.
class Stopwatch {
 public:
  explicit Stopwatch(Device& device, std::function<bool()> interrupted = {})
      : device_(device), interrupted_(std::move(interrupted)) {}

  Device& device() const { return device_; }

  /// Options for a compile that `interrupted` also stops.
  CompileOptions compile_options(const Costs& costs) const;

  /// The workload's inputs and outputs, as they are before a first step.
  const Bindings& bind(const Workload& work);

  /// Loads a program with the buffers of `work`.
  std::unique_ptr<Executable> load(const Workload& work, const Program& program, bool traced = false);

  /// Nanoseconds a step by the host's clock: the median of a few launches of about `launch_ns` each.
  double time(Executable& executable, double launch_ns = 40e6);
  /// Likewise, once the work has gone on for as long as a card takes to settle at its power limit.
  double time_sustained(Executable& executable);
  double time(const Workload& work, const Program& program) { return time(*load(work, program)); }

  /// Traces a step that follows others in its launch.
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
