#include "bench/calibrate.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>

#include "bench/trace_costs.h"
#include "compiler/compile.h"
#include "llm/capacity.h"
#include "llm/split.h"
#include "llm/target.h"

namespace headrace::bench {
namespace {

/// From one whose step is all latency to one whose step is all bandwidth. None is a published model.
std::vector<llm::Config> made_up_models() {
  std::vector<llm::Config> models{
      {.hidden = 768,
       .intermediate = 2048,
       .layers = 12,
       .heads = 12,
       .kv_heads = 4,
       .head = 64,
       .qkv_bias = true},
      {.hidden = 1536,
       .intermediate = 5120,
       .layers = 8,
       .heads = 12,
       .kv_heads = 6,
       .head = 128,
       .qk_norm = true},
      {.hidden = 3072, .intermediate = 7168, .layers = 8, .heads = 48, .kv_heads = 8, .head = 64},
      {.hidden = 5120, .intermediate = 13312, .layers = 4, .heads = 40, .kv_heads = 8, .head = 128}};
  for (llm::Config& model : models) {
    model.vocab = 16 * model.hidden;
    model.norm_eps = 1e-5F;
    model.tied = true;
    model.windows.resize(model.layers);
  }
  return models;
}

Probe probe_of(const llm::Config& model, const Machine& machine, uint32_t batch, uint32_t context,
               bool handoffs) {
  const std::vector<uint32_t> lengths(batch, context);
  const std::vector<int32_t> owners =
      llm::share_parts(llm::split_rule(model, machine), lengths, llm::page_rows(model));
  return {
      .name = fmt::format("hidden {}, batch {}, context {}, {} cores, {}", model.hidden, batch, context,
                          machine.cores, handoffs ? "handoffs" : "counters"),
      .work = decode_step(model, lengths, owners),
      .machine = machine,
      .options = {.positions = llm::longest_part(owners, lengths), .refine = false, .handoffs = handoffs}};
}

double predicted_ns(const Probe& probe, const Costs& costs) {
  CompileOptions options = probe.options;
  options.costs = costs;
  return predict(probe.work.graph, probe.machine, options);
}

double misfit(const Costs& costs, const std::vector<Probe>& probes) {
  double sum = 0;
  for (const Probe& probe : probes)
    sum += std::pow(std::log(predicted_ns(probe, costs) / probe.measured_ns), 2);
  return sum;
}

void scale(Terms& terms, double factor) {
  for (double& term : terms) term *= factor;
}

/// To three digits, which is more than a measurement gives.
Costs rounded(Costs costs) {
  const auto round = [](double& value) {
    value = value < 0.01 ? 0 : std::stod(fmt::format("{:.3g}", value));
  };
  for (double* value : {&costs.memory_rate, &costs.cache_rate, &costs.core_rate, &costs.step_ns})
    round(*value);
  for (Terms* edge : {&costs.handoff, &costs.counter}) std::ranges::for_each(*edge, round);
  for (Terms& uop : costs.uops) std::ranges::for_each(uop, round);
  return costs;
}

/// Prefetches as far as the machine allows, whatever the costs say.
Program program_of(const Probe& probe) {
  Program program = compile(probe.work.graph, probe.machine, probe.options);
  program.prefetch_bytes = probe.machine.prefetch_bytes;
  return program;
}

bool prefetch_pays(Stopwatch& stopwatch, const Probe& probe) {
  Program program = program_of(probe);
  if (program.prefetch_bytes == 0) return false;
  const double with = stopwatch.time(probe.work, program);
  program.prefetch_bytes = 0;
  return with < 0.99 * stopwatch.time(probe.work, program);
}

}  // namespace

std::vector<Probe> probes_for(const Machine& machine, const Costs& guess) {
  constexpr double kLongestNs = 1e8;
  Machine few_cores = machine;
  few_cores.cores = ceil_div(machine.cores, 16U);
  std::vector<Probe> probes;
  for (const llm::Config& model : made_up_models()) {
    for (const uint32_t batch : {1, 4, 8, 16}) probes.push_back(probe_of(model, machine, batch, 128, true));
    for (const uint32_t batch : {1, 8}) probes.push_back(probe_of(model, machine, batch, 320, false));
    probes.push_back(probe_of(model, machine, 1, 4096, true));
    if (model.hidden >= 1024) probes.push_back(probe_of(model, few_cores, 1, 128, true));
  }
  std::erase_if(probes, [&](const Probe& probe) { return predicted_ns(probe, guess) > kLongestNs; });
  return probes;
}

Costs fit_to_steps(Costs costs, const std::vector<Probe>& probes, bool prefetch_pays) {
  const std::vector<std::function<void(Costs&, double)>> knobs{
      [](Costs& c, double factor) { c.memory_rate *= factor; },
      [](Costs& c, double factor) { c.cache_rate *= factor; },
      [](Costs& c, double factor) { c.core_rate *= factor; },
      [](Costs& c, double factor) { c.step_ns *= factor; },
      [](Costs& c, double factor) { scale(c.handoff, factor); },
      [](Costs& c, double factor) { scale(c.counter, factor); },
      [](Costs& c, double factor) {
        for (Terms& uop : c.uops) scale(uop, factor);
      }};
  const auto settle = [&](Costs& c) {
    c.cache_rate = prefetch_pays ? std::max(c.cache_rate, 1.15 * c.memory_rate) : c.memory_rate;
    return misfit(c, probes);
  };

  double least = settle(costs);
  for (const double stride : {1.25, 1.1, 1.1, 1.04, 1.04, 1.01, 1.01}) {
    for (const auto& turn : knobs) {
      for (const double factor : {stride, 1 / stride}) {
        for (bool better = true; better;) {
          Costs tried = costs;
          turn(tried, factor);
          const double error = settle(tried);
          better = error < 0.998 * least;
          if (better) std::tie(costs, least) = std::pair{tried, error};
        }
      }
    }
  }
  return costs;
}

std::string calibrate(Stopwatch& stopwatch) {
  const Device& device = stopwatch.device();
  Costs costs = llm::built_in_costs(device);
  std::vector<Probe> probes = probes_for(device.machine(), costs);
  const Probe largest = probe_of(made_up_models().back(), device.machine(), 1, 128, true);
  const bool prefetches = prefetch_pays(stopwatch, largest);

  TraceCosts traced;
  for (Probe& probe : probes) {
    if (!prefetches) probe.machine.prefetch_bytes = 0;
    const Program program = program_of(probe);
    probe.measured_ns = stopwatch.time(probe.work, program);
    traced.add(*stopwatch.trace(probe.work, program));
  }
  traced.fit(costs);
  // No probe has these, and their handler is that of `add`.
  costs.of(Opcode::kCopy) = costs.of(Opcode::kMul) = costs.of(Opcode::kAdd);
  costs = rounded(fit_to_steps(costs, probes, prefetches));

  std::string text = fmt::format("{}\n# {}, {} cores. Each probe's µs a step, measured and predicted:\n",
                                 to_text(costs), device.name(), device.machine().cores);
  for (const Probe& probe : probes) {
    text += fmt::format("# {:9.1f} {:9.1f}  {}\n", probe.measured_ns * 1e-3,
                        predicted_ns(probe, costs) * 1e-3, probe.name);
  }
  return text;
}

}  // namespace headrace::bench
