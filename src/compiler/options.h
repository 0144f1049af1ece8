#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "compiler/costs.h"
#include "graph/op.h"

namespace headrace {

/// How a result reaches the operators that use it.
enum class Path : uint8_t {
  kByRule,  // the `fuse` pass decides
  kArena,   // fused: each task that needs it computes it, unless something needs it in global memory
  kGlobal,  // stored, and loaded into the arena
  kTiles,   // stored, and streamed through slots to the operators that can take it so
};

/// How jobs share the machine; see docs/internals/overlap.md. A *job* is a part of the graph that has no
/// result in common with the rest.
enum class Policy : uint8_t {
  kByCost,
  kStages,  // all jobs go through the stages together
  kPair,    // two jobs at a time, with equal shares
  kShares,  // three at a time, with the shares that a search finds
  kQueues,  // each task goes to the core that is free first, and waits for bands of rows
  kReady,   // as kQueues, but cores claim the tasks whose time depends on data
};

constexpr std::array<std::string_view, 6> kPolicies{"auto", "stages", "pair", "shares", "queues", "ready"};

constexpr std::string_view name_of(Policy policy) { return kPolicies.at(static_cast<size_t>(policy)); }

/// What can be chosen about a node. Zero or empty leaves a thing to the compiler.
struct Choice {
  Path path = Path::kByRule;
  std::string decomposition;  // the label of one that its operator offers; any other leaves it as it is
  bool forces_path = false;   // refuse the graph if `path` is impossible
  Traits constraint{};        // what the decomposition must meet
  uint32_t column = 0;        // how many bands of rows are ordered together, as GROUP_M in a GEMM
  uint32_t first_core = 0, cores = 0;
  std::optional<bool> multicast;
  bool claimed = false;  // its tasks go into a pool

  bool operator==(const Choice&) const = default;
};

struct CompileOptions {
  Costs costs = Costs::h100();
  uint32_t positions = 128;  // the context length to optimise for
  bool check = true;         // prove the program right before it is returned
  /// Called often, on the compiling thread. What it throws ends the compile and reaches the caller, provided
  /// that it is neither an InputError nor a DeviceError.
  std::function<void()> check_interrupt;

  // What a schedule sets.

  std::map<std::string, Choice> pinned;  // by the name of a node
  uint32_t slots = 0;                    // 0: as many as fit
  Policy policy = Policy::kByCost;
  uint32_t longest_ns = 0;  // a strip that would take longer is cut narrower; 0: no limit

  // The rest is for experiments.

  bool refine = true;            // false: all other nodes follow the rules, whatever that costs
  bool overlap = true;           // false: no tile is requested until its task's operands are
  bool flows = true;             // false: a stream's loads that wait all share one flow
  std::optional<bool> prefetch;  // if the machine can, or not; empty: by cost
  std::optional<bool> handoffs;  // true: wherever possible; false: nowhere; empty: by cost

  /// A schedule's rewrites are for matvecs and matmuls, so no product is then a skinny GEMM.
  bool has_schedule() const { return !pinned.empty() || slots != 0; }

  void poll_interrupt() const {
    if (check_interrupt) check_interrupt();
  }
};

}  // namespace headrace
