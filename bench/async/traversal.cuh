// The example's traversal, against a kernel launch for each level of the tree.
#pragma once

#include "measure.cuh"

#include "../../examples/async/tree.h"

namespace headrace::bench {

struct Branch {
  uint32_t first_child, children, distance;
};

/// A thread for each of the `sizes[0]` branches of a level. Those of the next are counted in `sizes[1]`.
static __global__ void expand(const Node* nodes, uint32_t* distances, const Branch* level, Branch* next,
                              uint32_t* sizes) {
  const uint32_t thread = blockIdx.x * blockDim.x + threadIdx.x;
  if (thread >= sizes[0]) return;
  const Branch from = level[thread];
  for (uint32_t id = from.first_child; id < from.first_child + from.children; ++id) {
    const Node child = nodes[id];
    const uint32_t distance = distances[id] = from.distance + child.length;
    if (child.children != 0) next[atomicAdd(&sizes[1], 1)] = {child.first_child, child.children, distance};
  }
}

/// Says whether every result was right.
inline bool compare_traversals(gpu::Card& card, uint32_t levels, uint32_t width) {
  constexpr uint32_t kThreads = 128;
  const std::vector<Node> tree = random_tree(levels, width);
  const std::vector<uint32_t> expected = distances_in(tree);
  Runtime memory({.executors = 1, .arena_bytes = 0});
  const Node* const nodes = memory.copy_in(tree).data();
  const std::span<uint32_t> distances = memory.copy_in(std::vector<uint32_t>(tree.size()));
  bool is_right = true;
  const auto measure = [&](auto run) {
    gpu::check(cudaMemsetAsync(distances.data(), 0, distances.size_bytes(), card.stream()),
               "to clear a result");
    card.synchronize();
    fmt::print(" {:7.2f}", median_ms(run));
    is_right &= memory.copy_out(distances) == expected;
  };

  fmt::print("{:6} {:6}", levels, width);
  for (const uint32_t warps : {1, 2, 4, 8, 16}) {
    Runtime runtime({.executors = warps * card.machine().cores, .deadline = kDeadline});
    measure([&] { runtime.block_on<descend>(nodes, distances.data(), tree[0], 0U); });
  }

  // Levels take turns with two lists. The root has its own, which lasts through the repeats.
  Branch* const root = memory.copy_in(std::vector<Branch>{{tree[0].first_child, tree[0].children, 0}}).data();
  Branch* const lists = memory.copy_in(std::vector<Branch>(2 * width)).data();
  uint32_t* const sizes = memory.copy_in(std::vector<uint32_t>(levels + 1, 1)).data();
  const gpu::Allocation host_size(card, sizeof(uint32_t), Residence::kHost);
  const gpu::GuardedStream stream = card.stream();
  const auto launch = [&](uint32_t level, uint32_t branches) {
    if (level == 0)
      gpu::check(cudaMemsetAsync(sizes + 1, 0, levels * sizeof *sizes, stream), "to clear the sizes");
    expand<<<ceil_div(branches, kThreads), kThreads, 0, stream>>>(
        nodes, distances.data(), level == 0 ? root : lists + level % 2 * width,
        lists + (level + 1) % 2 * width, sizes + level);
  };
  measure([&] {
    for (uint32_t level = 0, size = 1; size != 0; size = *host_size.get<uint32_t>()) {
      launch(level++, size);
      gpu::check(cudaMemcpyAsync(host_size.get(), sizes + level, sizeof size, cudaMemcpyDeviceToHost, stream),
                 "to read a level's size");
      gpu::check(cudaStreamSynchronize(stream), "while running");
    }
  });
  measure([&] {
    for (uint32_t level = 0; level + 1 < levels; ++level) launch(level, width);
  });
  fmt::print("\n");
  return is_right;
}

inline bool compare_traversals(gpu::Card& card) {
  fmt::print(
      "traversal, in ms: tasks on 1 to 16 warps an SM; a launch a level, which asks for each level's size or "
      "is told the depth\nlevels  width       1       2       4       8      16    asks    told\n");
  bool is_right = true;
  for (const auto [levels, width] : {std::pair{1000, 256}, {1000, 2048}, {200, 16384}, {20, 262144}})
    is_right &= compare_traversals(card, levels, width);
  return is_right;
}

}  // namespace headrace::bench
