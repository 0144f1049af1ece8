// A ragged tree, and a task that finds how far each of its nodes is from the root.
#pragma once

#include <headrace/async.h>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <random>
#include <vector>

struct alignas(16) Node {
  uint32_t first_child, children;
  uint32_t length;  // of the edge from its parent
};

/// Follows one branch, and spawns a task for each other one. Idle executors steal those.
HEADRACE_ASYNC inline headrace::async::Task<> descend(const Node* nodes, uint32_t* distances, Node from,
                                                      uint32_t distance) {
  while (from.children != 0) {
    Node next{};
    for (uint32_t id = from.first_child; id < from.first_child + from.children; ++id) {
      const Node child = nodes[id];
      distances[id] = distance + child.length;
      if (child.children == 0) continue;
      if (next.children == 0) {
        next = child;
      } else {
        spawn(descend(nodes, distances, child, distance + child.length));
      }
    }
    from = next;
    distance += next.length;
  }
  co_return;
}

/// It grows to `width` nodes a level. Most nodes are then leaves, and the others have 1 to 7 children.
inline std::vector<Node> random_tree(uint32_t levels, uint32_t width) {
  std::mt19937 random(levels);
  std::vector<Node> nodes(1);
  for (size_t level = 1, first = 0; level < levels; ++level) {
    std::vector<size_t> parents(nodes.size() - first);
    std::iota(parents.begin(), parents.end(), first);
    std::shuffle(parents.begin(), parents.end(), random);
    first = nodes.size();
    for (const size_t parent : parents) {
      if (nodes.size() - first >= width) break;
      nodes[parent].first_child = nodes.size();
      nodes[parent].children = 1 + random() % 7;
      for (uint32_t i = 0; i < nodes[parent].children; ++i)
        nodes.push_back({.length = static_cast<uint32_t>(1 + random() % 100)});
    }
  }
  return nodes;
}

/// The plain way, which works because parents come before their children.
inline std::vector<uint32_t> distances_in(const std::vector<Node>& nodes) {
  std::vector<uint32_t> distances(nodes.size());
  for (size_t parent = 0; parent < nodes.size(); ++parent) {
    for (uint32_t i = 0, id = nodes[parent].first_child; i < nodes[parent].children; ++i, ++id)
      distances[id] = distances[parent] + nodes[id].length;
  }
  return distances;
}
