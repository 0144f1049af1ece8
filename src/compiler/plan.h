#pragma once

#include <cstdint>
#include <map>
#include <string>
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

  const Choice& of(const Node& node) const {
    static const Choice by_rule;
    if (const auto pinned = pinned_->find(node.name); pinned != pinned_->end()) return pinned->second;
    const auto chosen = choices_.find(family_of(node));
    return chosen == choices_.end() ? by_rule : chosen->second;
  }

  /// It has no effect on a node that is pinned.
  Choice& edit(const Family& family) { return choices_[family]; }

 private:
  const std::map<std::string, Choice>* pinned_;
  std::map<Family, Choice> choices_;
};

}  // namespace headrace::compiler
