#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "compiler/options.h"
#include "graph/graph.h"
#include "isa/machine.h"

namespace headrace::compiler {

/// Nodes of one name and width are the same operation in different layers. They get the same choice, which
/// keeps the search short and lets the layers become a loop.
using NodeKey = std::pair<std::string, uint32_t>;

inline NodeKey node_key(const Node& node) { return {node.name, node.shape.cols}; }

struct Partition {
  uint32_t first_core = 0, cores = 0;

  auto operator<=>(const Partition&) const = default;
};

/// How the jobs share the machine.
struct Sharing {
  Policy policy = Policy::kStages;
  /// For each stream, job j runs on partition j modulo their number. With none, every job has all the cores.
  std::array<std::vector<Partition>, kMaxStreams> partitions;

  bool goes_by_waves() const { return policy == Policy::kQueues || policy == Policy::kReady; }
};

/// A choice for every node. With the graph and the machine, it determines all tasks and their places.
class Plan {
 public:
  explicit Plan(const CompileOptions& options) : options_(&options) {}

  const CompileOptions& options() const { return *options_; }
  const Sharing& sharing() const { return sharing_; }
  void share(Sharing sharing) { sharing_ = std::move(sharing); }

  /// Whether a product of too many rows for a matvec is at first a skinny GEMM, where it can be one.
  bool starts_skinny() const { return starts_skinny_; }
  void start_skinny() { starts_skinny_ = true; }

  /// The choice that a schedule has fixed for nodes of this name.
  Choice pinned_for(const std::string& name) const {
    const auto pinned = options_->pinned.find(name);
    return pinned == options_->pinned.end() ? Choice{} : pinned->second;
  }

  Choice of(const Node& node) const {
    Choice choice = pinned_for(node.name);
    if (const auto chosen = choices_.find(node_key(node)); chosen != choices_.end()) {
      if (choice.path == Path::kByRule) choice.path = chosen->second.path;
      if (choice.decomposition.empty()) choice.decomposition = chosen->second.decomposition;
    }
    return choice;
  }

  /// Where a root runs. The split-K parts of a matmul, and a node that absorbed it, inherit its placement.
  Choice placing_of(const Node& node) const {
    Choice placing;
    for (const std::string& name : {node.absorbed, node.name.substr(0, node.name.find(".part")), node.name}) {
      const Choice own = pinned_for(name);
      if (own.column != 0) placing.column = own.column;
      if (own.cores != 0) std::tie(placing.first_core, placing.cores) = std::pair{own.first_core, own.cores};
      if (own.multicast) placing.multicast = own.multicast;
      placing.claimed |= own.claimed;
    }
    return placing;
  }

  /// Edits have no effect on what a schedule has pinned.
  Choice& edit(const NodeKey& key) { return choices_[key]; }

 private:
  const CompileOptions* options_;
  Sharing sharing_;
  bool starts_skinny_ = false;
  std::map<NodeKey, Choice> choices_;
};

}  // namespace headrace::compiler
