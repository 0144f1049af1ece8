#pragma once

#include <cstdint>
#include <vector>

#include "compiler/task.h"

namespace headrace::compiler {

/// A root, cut into strips that go to consecutive workers. A worker is one stream of one core.
struct Tiling {
  Value root{};
  uint32_t height = 0, width = 0;  // of a strip
  uint32_t strips = 0;
  uint32_t first_worker = 0;
  std::vector<Task> sample;  // of one whole strip, which stands for all in estimates
};

/// The roots that have the same number of dependencies between cores before them.
using Stage = std::vector<Tiling>;

/// The roots of a stage share the machine: each further worker goes to the one whose strips read most.
/// Throws InputError if a root cannot fit.
std::vector<Stage> tile(const Graph& graph, const Homes& homes, const Machine& machine);

/// Lowered tasks that fit, for every strip. Each depends only on tasks of earlier stages, and comes after
/// them in the result.
std::vector<Task> place(const Graph& graph, const Homes& homes, const Machine& machine,
                        const std::vector<Stage>& stages);

}  // namespace headrace::compiler
