// Using operators of your own. headrace/operator.h is for writing them, and docs/operators.md is the manual.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/graph.h"

namespace headrace::graph {

/// Loads a module that headrace_add_operators() made, for good, so that Graph::apply() and the text form know
/// its operators. Loading one again does nothing. Throws InputError, and adds none of them, if it was built
/// against another Headrace or if a name is taken.
void load_operators(const std::string& path);

/// A use of an operator, with inputs that are uniform from `least` to `most`.
struct Trial {
  std::vector<Shape> inputs;
  std::map<std::string, double> attributes;
  DType dtype = DType::kF32;  // of the result
  std::string device = "cpu";
  float least = -2, most = 2;
  /// Relative to an element, or to the result's root mean square if that is more. The default is 2e-5 for f32
  /// and 2^-7 for bf16.
  std::optional<float> tolerance;
  uint64_t seed = 1;
};

/// Runs the operator's handlers alone on pieces of each tiling. Throws DeviceError if one differs from the
/// reference, writes outside its result and scratch, or depends on anything outside its footprint.
void check_operator(std::string_view name, const Trial& trial);

}  // namespace headrace::graph
