// What the passes hand to each other.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <ranges>
#include <vector>

#include "graph/graph.h"
#include "graph/op.h"
#include "isa/address.h"
#include "isa/limits.h"
#include "isa/machine.h"

namespace headrace::compiler {

/// An array with one item for each node of a graph.
template <class T>
class PerNode {
 public:
  explicit PerNode(const Graph& graph) : items_(graph.nodes().size()) {}
  T& operator[](Value value) { return items_[static_cast<size_t>(value)]; }
  const T& operator[](Value value) const { return items_[static_cast<size_t>(value)]; }

 private:
  std::vector<T> items_;
};

/// The graph's nodes, in order.
inline auto values_of(const Graph& graph) {
  return std::views::iota(size_t{0}, graph.nodes().size()) |
         std::views::transform([](size_t number) { return static_cast<Value>(number); });
}

enum class Where : uint8_t {
  kUnused,  // nothing needs it
  kSource,  // in a tensor of the caller's, or picked from one
  kArena,   // each task that needs it computes it
  kGlobal,  // it is a *root*: it has tasks of its own, which store it
};

/// Where a node's result lives.
struct Home {
  Where where = Where::kUnused;
  bool is_needed_globally = false;  // by some use, or by the graph's caller
  bool tiled = false;               // operators that read whole rows of it take it as tiles
  bool has_one_use = false;
};

using Homes = PerNode<Home>;

inline bool is_vector_stream(const Machine& machine, uint32_t stream) {
  return machine.is_split() && stream == kVectorStream;
}

inline uint32_t streams_of(const Machine& machine) { return machine.is_split() ? 2 : machine.streams; }

/// The part of a core's local memory that one stream's tasks may use as their arena.
inline uint32_t arena_budget(const Machine& machine, uint32_t stream = 0) {
  if (is_vector_stream(machine, stream)) return machine.vector_bytes;
  return (machine.local_bytes - machine.vector_bytes) / 2 / machine.streams / kLineBytes * kLineBytes;
}

/// In a split core the matrix stream's arena comes last, so that what it does not use can become slots.
inline uint32_t arena_offset(const Machine& machine, uint32_t stream) {
  if (machine.is_split()) return stream == kVectorStream ? 0 : machine.vector_bytes;
  return stream * arena_budget(machine);
}

inline uint32_t slots_beside(uint64_t arena_bytes, const Machine& machine) {
  return std::min<uint64_t>(kMaxSlots, (machine.local_bytes - arena_bytes) / kTileBytes);
}

/// All the memory that the arena leaves, for tiles that take only their own size.
inline uint32_t ring_beside(uint64_t arena_bytes, const Machine& machine) {
  const uint64_t left = (machine.local_bytes - arena_bytes) / kSlotAlignment * kSlotAlignment;
  return std::min<uint64_t>(left, uint64_t{kMaxSlots + 1} * kTileBytes);
}

/// The arena that a task of a tall result should stay within, to leave the tensor cores most of the slots.
inline uint32_t piece_budget(const Machine& machine, uint32_t stream = 0) {
  if (is_vector_stream(machine, stream)) return machine.vector_bytes;
  const uint32_t slots = ceil_div(slots_beside(0, machine) * 5, 6U);
  return std::clamp(machine.local_bytes - slots * kTileBytes, kTileBytes, arena_budget(machine));
}

/// In a graph that takes no tiles, the arena holds two tasks or more, and some load while another runs. This
/// is the most that each may have. It leaves two slots, since the loads of a wide program take some.
inline uint32_t overlap_budget(const Machine& machine) {
  constexpr uint32_t kAmple = 6 * kTileBytes;  // a CPU's cache would not hold more
  const uint32_t room = streams_of(machine) == 1 ? machine.local_bytes - 2 * kTileBytes : 0;
  return std::max(arena_budget(machine) / 2, std::min(room / 2 / kLineBytes * kLineBytes, kAmple));
}

/// How many tasks of this size take turns in the arena of such a graph.
inline uint32_t buffers_for(uint64_t arena_bytes, const Machine& machine) {
  constexpr uint64_t kMost = 4;
  return std::clamp<uint64_t>(uint64_t{2} * overlap_budget(machine) / std::max<uint64_t>(arena_bytes, 1), 1,
                              kMost);
}

/// The tiles that a skinny GEMM holds, and the local memory that leaves it those whatever the arena takes.
constexpr uint32_t kSkinnyTiles = 6, kSkinnyBytes = 2 * kSkinnyTiles * kTileBytes;

/// Tensor-core work needs a machine of one stream. A split core has registers for only one panel of columns.
inline bool can_run(const Machine& machine, const Decomposition& offer) {
  if (offer.is_skinny)
    return machine.streams == 1 && !machine.is_split() && machine.local_bytes >= kSkinnyBytes;
  return !offer.is_wide || (machine.streams == 1 && (!machine.is_split() || offer.traits.cols <= kPanelRows));
}

/// A tensor-core task has a single store, so its result can go to at most one output.
inline bool can_give_tiles(const Node& node) {
  return node.sinks.empty() || (node.sinks.size() == 1 && !node.sinks[0].next);
}

/// A µop of the memory section. Until `bind` has run, `data` stands in for its tensor and plane.
struct MemoryUop {
  Uop uop;
  Value data{};
  std::optional<Value> index;  // stands in for the index tensor, if that may be computed
  std::optional<Sink> sink;    // set if a store goes to an output, not to the home of `data`
  TileShape tile{};
  uint32_t consumer = 0;   // in a task's body: the pc from which the next compute µop takes this load
  uint32_t positions = 0;  // as in Lowering::Pages

  /// What the load waits for, if other tasks compute it.
  Value awaited() const { return uop.opcode == Opcode::kLoadPicked ? *index : data; }

  /// Whether it may load nothing, and so order nothing.
  bool may_be_empty() const {
    return uop.is_memory() && takes_slots(uop.opcode) && uop.memory.range.is_set();
  }

  bool is_woven() const { return uop.is_memory() && uop.memory.weave != 0; }
  bool is_load() const { return uop.kind() == UopKind::kLoad; }
  bool is_store() const { return uop.kind() == UopKind::kStore; }
  bool loads_tiles() const { return is_load() && takes_slots(uop.opcode); }
  bool loads_place() const { return is_load() && !loads_tiles(); }
};

/// What a task needs of the tensor cores, the SIMT cores and the copy engine.
struct Needs {
  double matrix_ns = 0;         // in the µops that take tiles
  double vector_ns = 0;         // in the others
  uint64_t streamed_bytes = 0;  // copied as tiles, while it computes
  uint64_t placed_bytes = 0;    // copied into and out of the arena
  uint32_t placed_rows = 0;     // the rows of those copies, each of which is issued separately
};

/// In nanoseconds from the start of the step. A task may hold slots from its issue on, and holds its arena
/// from its start. Its end frees both, and completes its event.
struct Times {
  double issue = 0, start = 0, end = 0;
};

/// One region of a root, computed on one stream of one core from operands in global memory.
struct Task {
  Value root{};
  Region region;
  uint32_t stage = 0, core = 0, stream = 0;
  /// For each operand, whether it may load while the stream's previous tasks run; empty if none may.
  /// Those lie end to end from `hoisted_offset`.
  std::vector<bool> hoisted;
  uint32_t overtakes = 1;  // the number of those tasks
  uint32_t hoisted_offset = 0;
  bool is_all_hoisted = false;  // so is all else that it has in the arena
  uint32_t shared_scratch = 0;  // if not zero, its scratch lies below this, and all else above
  bool is_claimed = false;      // any free core may run it, and `core` is ignored
  uint32_t pool = 0;            // its pool if it is claimed, or else the next pool after it
  Needs needs;
  Times planned;

  // The rest is what `lower` makes of the above.
  std::vector<MemoryUop> operands;  // loads into the arena
  std::vector<MemoryUop> body;      // control µops, runs of tiles, late operands and early stores
  std::vector<MemoryUop> results;   // stores
  std::vector<Uop> compute;
  uint64_t arena_bytes = 0;
  uint32_t scratch_bytes = 0;  // among those

  /// Whether its result stays in the arena, although its tiles come as a weave.
  bool is_skinny() const {
    return !operands.empty() &&
           std::ranges::any_of(body, [](const MemoryUop& load) { return load.is_woven(); });
  }

  /// Whether it is a skinny GEMM of one expert slot.
  bool is_grouped_skinny(const Graph& graph) const { return graph[root].op->grain.may_idle && is_skinny(); }

  bool takes_tiles() const { return std::ranges::any_of(body, &MemoryUop::loads_tiles); }

  size_t stores() const { return results.size() + std::ranges::count_if(body, &MemoryUop::is_store); }

  bool is_hoisted(size_t operand) const { return operand < hoisted.size() && hoisted[operand]; }

  template <class Visit>
  void for_each_load(const Visit& visit) const {
    for (const auto* part : {&operands, &body}) {
      for (const MemoryUop& load : *part) {
        if (load.is_load()) visit(load);
      }
    }
  }
};

}  // namespace headrace::compiler
