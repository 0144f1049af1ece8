#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "compiler/costs.h"
#include "graph/op.h"

namespace headrace {

/// How a result reaches the operators that use it.
enum class Path : uint8_t {
  kByRule,  // as `fuse` sees fit
  kArena,   // fused: each task that needs it computes it, unless something needs it in global memory
  kGlobal,  // stored, and loaded into the arena
  kTiles,   // stored, and streamed through slots to the operators that can take it so
};

/// What can be chosen about a node. Zero or empty leaves a thing to the compiler.
struct Choice {
  Path path = Path::kByRule;
  std::string decomposition;  // the label of one that its operator offers; any other leaves it as it is
  bool insists = false;       // on the path, where the compiler would otherwise take the nearest that it can
  Traits wish{};              // that the decomposition must meet
  uint32_t column = 0;        // the tasks that go down the result before any go across
  uint32_t first_core = 0, cores = 0;
  std::optional<bool> multicast;

  bool operator==(const Choice&) const = default;
};

struct CompileOptions {
  Costs costs = Costs::h100();
  uint32_t positions = 128;  // that a run of pages is expected to hold
  bool check = true;         // prove the program right before it is returned

  // What a schedule sets.

  std::map<std::string, Choice> pinned;  // by the name of a node
  uint32_t slots = 0;                    // 0: as many as fit

  // The rest is for experiments.

  bool refine = true;            // false: all other nodes follow the rules, whatever that costs
  bool overlap = true;           // false: no tile is requested until its task's operands are
  bool flows = true;             // false: a stream's loads that wait all share one flow
  std::optional<bool> prefetch;  // if the machine can, or not; empty: by cost
  std::optional<bool> handoffs;  // wherever one is possible, or nowhere; empty: by cost
};

}  // namespace headrace
