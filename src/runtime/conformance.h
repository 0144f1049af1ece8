// Tests the handlers of a short-form operator against what the checker trusts: its reference and its
// footprint.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "isa/meaning.h"
#include "isa/shape.h"
#include "runtime/device.h"

namespace headrace {

/// As graph::Trial.
struct OperatorTrial {
  std::string name;
  std::vector<Shape> inputs;
  Attributes attributes;
  DType result = DType::kF32;
  float least = -2, most = 2;
  std::optional<float> tolerance;
  uint64_t seed = 1;
};

/// The first fault, if there is one. Throws InputError if the operator does not take the trial.
std::optional<std::string> find_nonconformance(Device& device, const OperatorTrial& trial);

}  // namespace headrace
