// One launch walks a tree whose shape only the device finds out. The task is in tree.h.
#include "tree.h"

#include <cstdio>

int main() {
  const std::vector<Node> tree = random_tree(200, 1000);

  headrace::async::Runtime runtime;
  const std::span<uint32_t> distances = runtime.copy_in(std::vector<uint32_t>(tree.size()));
  runtime.block_on<descend>(runtime.copy_in(tree).data(), distances.data(), tree[0], 0U);

  const bool is_right = runtime.copy_out(distances) == distances_in(tree);
  std::printf("the distances of %zu nodes are %s\n", tree.size(), is_right ? "right" : "WRONG");
  return is_right ? 0 : 1;
}
