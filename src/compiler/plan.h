#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <utility>

#include "compiler/options.h"
#include "graph/graph.h"

namespace headrace::compiler {

/// Nodes of one name and width are the same thing in different layers. They get the same choice, which keeps
/// the search short and lets the layers become a loop.
using Family = std::pair<std::string, uint32_t>;

inline Family family_of(const Node& node) { return {node.name, node.shape.cols}; }

/// A choice for every node. With the graph and the machine, it determines all tasks and their places.
class Plan {
 public:
  explicit Plan(const CompileOptions& options) : pinned_(&options.pinned) {}

  /// What a schedule says.
  Choice pinned_for(const std::string& name) const {
    const auto pinned = pinned_->find(name);
    return pinned == pinned_->end() ? Choice{} : pinned->second;
  }

  Choice of(const Node& node) const {
    Choice choice = pinned_for(node.name);
    if (const auto chosen = choices_.find(family_of(node)); chosen != choices_.end()) {
      if (choice.path == Path::kByRule) choice.path = chosen->second.path;
      if (choice.decomposition.empty()) choice.decomposition = chosen->second.decomposition;
    }
    return choice;
  }

  /// Where a root runs. The parts of a product go as the product does, and so does a node that has absorbed
  /// it.
  Choice placing_of(const Node& node) const {
    Choice placing;
    for (const std::string& name : {node.absorbed, node.name.substr(0, node.name.find(".part")), node.name}) {
      const Choice own = pinned_for(name);
      if (own.column != 0) placing.column = own.column;
      if (own.cores != 0) std::tie(placing.first_core, placing.cores) = std::pair{own.first_core, own.cores};
      if (own.multicast) placing.multicast = own.multicast;
    }
    return placing;
  }

  /// It has no effect on what is pinned.
  Choice& edit(const Family& family) { return choices_[family]; }

 private:
  const std::map<std::string, Choice>* pinned_;
  std::map<Family, Choice> choices_;
};

}  // namespace headrace::compiler
