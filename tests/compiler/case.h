// A graph with its data, which is run both by the evaluator and as a compiled program.
#pragma once

#include <fmt/format.h>

#include <random>
#include <string>
#include <vector>

#include "graph/evaluate.h"
#include "runtime/device.h"

namespace headrace {

class Case {
 public:
  explicit Case(uint64_t seed = 1) : random_(seed) {}

  Graph graph;

  /// Normally distributed.
  TensorId random_tensor(const Layout& layout, float deviation = 1);
  Value random(DType dtype, uint32_t rows, uint32_t cols, float deviation = 1) {
    return graph.plane(random_tensor({.dtype = dtype, .rows = rows, .cols = cols}, deviation), 0);
  }
  /// Random weights, which the device packs for itself. The evaluator gets what they widen to.
  Value packed(Encoding encoding, uint32_t rows, uint32_t cols);
  /// The same elements in each copy.
  Value integers(uint32_t rows, const std::vector<int32_t>& elements, uint32_t copies = 1);
  void output(Value value) { graph.output(next_name(), value); }

  std::vector<float>& data(Value input) { return tensors_.at(graph[graph[input].plane.tensor].name); }
  uint32_t below(uint32_t limit) { return static_cast<uint32_t>(random_() % limit); }

  HostTensors evaluated(uint32_t steps = 1) const;
  /// Every tensor after the steps.
  HostTensors run(Device& device, const Machine& machine, uint32_t steps = 1) const;
  HostTensors run(Device& device, const Program& program, uint32_t steps = 1) const;

  /// Expects equal integers, NaN in the same places, and each row of floats within `tolerance` of the
  /// evaluator's, relative to that row's norm.
  void expect_match(Device& device, const Machine& machine, float tolerance, uint32_t steps = 1) const;
  void expect_match(Device& device, const Program& program, float tolerance, uint32_t steps = 1) const;

 private:
  std::string next_name() const { return fmt::format("t{}", graph.tensors().size()); }

  std::mt19937_64 random_;
  HostTensors tensors_;
  std::map<std::string, formats::Source> sources_;  // of the packed ones
};

/// Float32 sums in another order.
constexpr float kFloatTolerance = 2e-5F;
/// One rounding to bf16 that falls the other way in every element.
constexpr float kBf16Tolerance = 0x1p-7F;

}  // namespace headrace
