// The fits, on times that are made from known costs.
#include "bench/calibrate.h"

#include <gtest/gtest.h>

#include <random>

#include "bench/trace_costs.h"
#include "compiler/compile.h"

namespace headrace::bench {
namespace {

TEST(Calibrate, FindsTheCostsOfAUopDespiteOutliers) {
  const Terms truth{700, 12, 190, 0, 90};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a test repeats
  Samples samples;
  for (int shape = 0; shape < 40; ++shape) {
    Terms counts{1};
    for (double& count : std::span(counts).subspan(1)) count = static_cast<double>(random() % 30);
    for (const double factor : {1, 1, 50}) samples.add(counts, factor * dot(truth, counts));
  }
  const Terms found = samples.fit();
  for (size_t term = 0; term < truth.size(); ++term) EXPECT_NEAR(found[term], truth[term], 0.5) << term;
}

TEST(Calibrate, FindsAMachineThatDiffersFromItsGuess) {
  Costs truth = Costs::h100();
  truth.memory_rate *= 0.6;
  for (double& term : truth.handoff) term *= 1.5;
  const auto predicted = [](const Probe& probe, const Costs& costs) {
    CompileOptions options = probe.options;
    options.costs = costs;
    return predict(probe.work.graph, probe.machine, options);
  };

  std::vector<Probe> probes = probes_for(Machine::hopper(), truth);
  std::erase_if(probes, [number = 0](const Probe&) mutable { return number++ % 5 != 1; });
  for (Probe& probe : probes) probe.measured_ns = predicted(probe, truth);
  const Costs found = fit_to_steps(Costs::h100(), probes);
  EXPECT_NEAR(found.memory_rate / truth.memory_rate, 1, 0.02);
  for (const Probe& probe : probes)
    EXPECT_NEAR(predicted(probe, found) / probe.measured_ns, 1, 0.05) << probe.name;
}

}  // namespace
}  // namespace headrace::bench
