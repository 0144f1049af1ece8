#include "bench/stopwatch.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>

#include "headrace/llm.h"

namespace headrace::bench {

double median_step_ns(const std::function<void(uint32_t)>& run, double run_ns, uint32_t probe_steps,
                      uint32_t warm_ups) {
  const auto time = [&](uint32_t steps) {
    const auto start = std::chrono::steady_clock::now();
    run(steps);
    return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count() / steps;
  };
  run(1);
  const auto steps = static_cast<uint32_t>(std::ceil(run_ns / time(probe_steps)));
  for (uint32_t i = 0; i < warm_ups; ++i) run(steps);
  std::array<double, 5> times{};
  for (double& ns : times) ns = time(steps);
  std::ranges::sort(times);
  return times[times.size() / 2];
}

CompileOptions Stopwatch::compile_options(const Costs& costs) const {
  const auto check_interrupt = [this] {
    if (interrupted_ && interrupted_()) throw Interrupted("");
  };
  return {.costs = costs, .check_interrupt = check_interrupt};
}

const Bindings& Stopwatch::bind(const Workload& work) {
  for (const TensorDecl& tensor : work.graph.tensors()) {
    const Layout& layout = tensor.layout;
    std::shared_ptr<Buffer>& buffer = buffers_[tensor.name];
    const bool is_new = !buffer || buffer->layout() != layout;
    if (is_new) {
      buffer.reset();  // first, to make room
      buffer = device_.allocate(layout, Residence::kDevice);
    }
    const auto given = work.tables.find(tensor.name);
    if (layout.dtype == DType::kI32 || given != work.tables.end()) {
      const std::vector<int32_t> table = given != work.tables.end()
                                             ? given->second
                                             : std::vector<int32_t>(size_t{layout.rows} * layout.cols);
      for (uint32_t copy = 0; copy < layout.copies; ++copy)
        buffer->write(layout.first_row(copy, 0), std::as_bytes(std::span(table)));
    } else if (is_new) {
      // A vector's values are near 1, as a norm's are. A matmul with a matrix keeps its input's scale.
      buffer->fill_random(
          std::hash<std::string>()(tensor.name), layout.rows == 1 ? 1 : 0,
          work.deviation != 0 ? work.deviation : 1 / std::sqrt(static_cast<float>(layout.cols)));
    }
  }
  return buffers_;
}

void Stopwatch::run(Executable& executable, uint32_t steps) {
  executable.launch(steps);
  finish(executable);
}

void Stopwatch::finish(Executable& executable) {
  do {
    if (interrupted_ && interrupted_()) throw Interrupted(executable.cancel());
  } while (!executable.wait(executable.launched(), std::chrono::milliseconds(20)));
}

std::unique_ptr<Executable> Stopwatch::load(const Workload& work, const Program& program, bool traced) {
  return device_.load(program, bind(work), {.trace_events = traced ? trace::events_per_unit(program) : 0});
}

double Stopwatch::time(Executable& executable, double launch_ns) {
  return median_step_ns([&](uint32_t steps) { run(executable, steps); }, launch_ns, 4);
}

double Stopwatch::time_sustained(Executable& executable) {
  constexpr double kLaunchNs = 80e6;
  time(executable, kLaunchNs);
  return time(executable, kLaunchNs);
}

std::unique_ptr<trace::Timeline> Stopwatch::trace(const Workload& work, const Program& program) {
  const std::unique_ptr<Executable> executable = load(work, program, /*traced=*/true);
  run(*executable, 8);
  return std::make_unique<trace::Timeline>(
      trace::Recording{.device = device_.name(), .program = program, .step = executable->trace()});
}

}  // namespace headrace::bench
