#include <set>

#include "compiler/passes.h"
#include "isa/require.h"

namespace headrace::compiler {
namespace {

void require_path(const Node& node, const Home& home, Path path) {
  const bool is_stored = home.where == Where::kGlobal || home.where == Where::kSource;
  require(path != Path::kArena || !is_stored, "`{}` cannot be fused: {}", node.name,
          home.is_needed_globally || !node.op ? "it is an input or an output, or is read or written as tiles"
                                              : "it would not fit the arena beside what uses it");
  require(path != Path::kTiles || home.tiled || home.is_needed_globally,
          "`{}` cannot be staged in slots: nothing that uses it takes tiles", node.name);
}

void require_placing(const Node& node, const Home& home, const Choice& choice) {
  if (choice.column == 0 && choice.cores == 0 && !choice.multicast && !choice.claimed) return;
  require(choice.multicast != true || (node.op && node.op->grain.gives_tiles()),
          "`{}` cannot multicast: it does not run on the tensor cores", node.name);
  require(home.where == Where::kGlobal, "`{}` has no tasks of its own: it is {}", node.name,
          node.op ? "fused into what uses it" : "an input");
}

}  // namespace

void require_constraints(const Candidate& candidate, const CompileOptions& options) {
  std::set<std::string> names;
  for (const Node& node : candidate.graph.nodes()) names.insert(node.name);
  for (const Value value : values_of(candidate.graph)) {
    const Node& node = candidate.graph[value];
    const Home& home = candidate.homes[value];
    const auto pinned = options.pinned.find(node.name);
    if (pinned == options.pinned.end() || home.where == Where::kUnused) continue;
    require(node.op || pinned->second.constraint == Traits{}, "`{}` cannot be cut: it is an input",
            node.name);
    if (pinned->second.forces_path) require_path(node, home, pinned->second.path);
    // Under split-K the sum has the matmul's name, but the placement applies to the parts.
    if (!names.contains(node.name + ".part0")) require_placing(node, home, pinned->second);
  }
}

}  // namespace headrace::compiler
