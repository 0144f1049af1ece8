#include "bench/rate.h"

#include "engine/target.h"
#include "trace/file.h"

namespace headrace::bench {

Rate measure_rate(Stopwatch& stopwatch, const Workload& work, const std::optional<Schedule>& schedule,
                  bool traced) {
  Device& device = stopwatch.device();
  const Costs costs = llm::costs_of(device);
  Rate rate;
  const Program program =
      schedule ? schedule->compile(work.graph, device.machine(), stopwatch.compile_options(costs))
               : llm::compile_tuned(work.graph, device, stopwatch.compile_options(costs), work.shape,
                                    &rate.is_tuned);
  const std::unique_ptr<Executable> executable = device.load(
      program, stopwatch.bind(work), {.trace_events = traced ? trace::events_per_unit(program) : 0});
  const double ns = stopwatch.time_sustained(*executable);
  rate.ms = ns * 1e-6;
  rate.tflops = work.flops / ns * 1e-3;
  rate.trace = trace::capture(device, program, *executable);
  return rate;
}

}  // namespace headrace::bench
