// A program's pools, as the runtimes search them.
//
// A task is *ready* once all the counters that its loads wait for are complete. At a `claim`, a core waits
// for the previous step to close and for its own stores to be done. Then, whenever one of its streams has
// begun all the tasks that it was given, it takes a ready one of that stream's that no core has taken. It
// goes on when none is left and its stores are done again. Registers are zero at the start of a task and
// after a claim.
#pragma once

#include <cstdint>
#include <vector>

#include "isa/pool_code.h"
#include "isa/program.h"

namespace headrace {

struct CounterId {
  uint16_t dependency = 0, plane = 0;

  auto operator<=>(const CounterId&) const = default;
};

/// Sorted, and each once.
std::vector<CounterId> counters_awaited(const CoreProgram& task);

/// The stream of a valid task.
inline uint32_t stream_of(const CoreProgram& task) { return task.memory.back().stream; }

struct Pools {
  /// The pcs at which a task's sections start.
  struct Start {
    uint32_t memory = 0, compute = 0;
  };

  /// Tasks of one stream that become ready together.
  struct Group {
    uint32_t first = 0, count = 0;  // in `starts`
    std::vector<CounterId> counters;
  };

  /// For a valid program.
  explicit Pools(const Program& program);

  /// A pool's groups for a stream are those from this one up to the next stream's, or the next pool's.
  uint32_t first_group(uint32_t pool, uint32_t stream) const { return bounds[pool * kMaxStreams + stream]; }

  /// Null unless the pc is one of a task's.
  const Uop* at(uint32_t pc) const {
    return pc >= kFirstTaskPc && pc - kFirstTaskPc < code.size() ? &code[pc - kFirstTaskPc] : nullptr;
  }

  std::vector<Uop> code;  // each section of each task, and after it its pool's `claim`
  std::vector<Start> starts;
  std::vector<Group> groups;
  std::vector<uint32_t> bounds{0};
};

}  // namespace headrace
