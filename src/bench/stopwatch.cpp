#include "bench/stopwatch.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>

#include "headrace/llm.h"

namespace headrace::bench {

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
      // A row is near one, as a norm's weight is, and a product with a matrix keeps its input's scale.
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

double Stopwatch::time(Executable& executable, double launch_ns) {
  const auto launch = [&](uint32_t steps) {
    const auto start = std::chrono::steady_clock::now();
    run(executable, steps);
    return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count() / steps;
  };
  launch(1);
  const auto steps = static_cast<uint32_t>(std::ceil(launch_ns / launch(4)));
  std::array<double, 5> times{};
  for (double& time : times) time = launch(steps);
  std::ranges::sort(times);
  return times[times.size() / 2];
}

double Stopwatch::time_sustained(Executable& executable) {
  constexpr double kLaunchNs = 80e6;
  time(executable, kLaunchNs);
  return time(executable, kLaunchNs);
}

double Stopwatch::time(const Workload& work, const Program& program) {
  return time(*device_.load(program, bind(work), {}));
}

std::unique_ptr<trace::Timeline> Stopwatch::trace(const Workload& work, const Program& program) {
  const std::unique_ptr<Executable> executable =
      device_.load(program, bind(work), {.trace_events = trace::events_per_unit(program)});
  run(*executable, 8);
  return std::make_unique<trace::Timeline>(
      trace::Recording{.device = device_.name(), .program = program, .step = executable->trace()});
}

}  // namespace headrace::bench
