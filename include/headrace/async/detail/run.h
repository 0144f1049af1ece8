// What the host and the executors of one run share. On a GPU it is all in global memory.
#pragma once

#include <cstddef>
#include <cstdint>

namespace headrace::async::detail {

struct Block;
struct Frame;

constexpr uint32_t kMaxSlots = 16;
constexpr uint32_t kMaxWarps = 16;         // executors on one SM
constexpr uint32_t kExecutorBytes = 2048;  // of shared memory, for each
constexpr uint32_t kDequeCells = 128;

enum class Ending : uint32_t { kRunning, kDone, kDeadline, kExhausted, kBadCopy, kBusySlot, kAbandoned };
enum class WaitReason : uint32_t { kYield, kItem, kRoom, kCounter, kSlot, kCopy };

/// A line of a task, and what it was doing there.
struct Record {
  WaitReason reason;
  uint32_t executor;
  uint32_t seen, wanted;
  uint32_t line;
  char file[44];
};

/// All zero when a run begins. Words that many executors touch have a cache line each.
struct Status {
  static constexpr uint32_t kRecords = 32;

  alignas(128) uint64_t arena_used;
  alignas(128) uint32_t balance;  // tasks spawned less tasks finished, modulo 2^32
  alignas(128) Ending ending;
  alignas(128) uint32_t waiting;  // tasks, when the run ended early. The first few have records
  Record fault, records[kRecords];
};

struct Plan {
  uint32_t executors;
  uint32_t roots;  // this many executors begin with the root task
  uint32_t slots, slot_bytes;
  uint64_t deadline_ns;
  uint64_t arena_bytes;
  std::byte* arena;
  void* call;  // the root's arguments and result
  Status* status;
  // These have an entry for each executor, and are zeroed like the status.
  uint32_t* deque_ends;
  Frame** deque_cells;
  Block** returned_blocks;
};

}  // namespace headrace::async::detail
