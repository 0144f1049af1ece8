// What the host hands to the kernel.
#pragma once

#include <cstddef>
#include <cstdint>

#include "isa/layout.h"
#include "isa/uop.h"
#include "runtime/report.h"
#include "runtime/trace.h"

namespace headrace::gpu {

struct alignas(16) LinkedTensor {
  std::byte* data;
  Layout layout;
  TileShape tile;
  uint32_t pitch;
  uint16_t tile_bytes;
  uint8_t tiles_in_flight;
  bool stored : 1;     // by this program, so its readers wait for the previous step
  bool read_once : 1;  // in a step, so not worth keeping in L2
};

struct alignas(16) LinkedDependency {
  uint32_t* counters;  // kCounterStride words apart
  uint32_t signals;
};

/// Each counter has a cache line to itself, so that its pollers delay nobody else.
constexpr uint32_t kCounterStride = kLineBytes / 4;

/// A Pools::Group on the device. Unused waits have zero signals.
struct alignas(16) LinkedGroup {
  struct Wait {
    uint32_t counter;  // in words, from LinkedPools::counters
    uint32_t signals;
  };

  Wait waits[kMaxTaskWaits];
  uint32_t first, count;
};

/// As in isa/pool.h.
struct LinkedPools {
  const Uop* code;
  const uint32_t* starts;  // two for each task
  const LinkedGroup* groups;
  const uint32_t* bounds;
  uint32_t* counters;
  /// The number of claims of each group: one array for even steps, then one for odd steps. A group's first
  /// claim in a step zeroes its count for the next.
  uint32_t* tickets;
  uint32_t group_count;
};

struct alignas(64) TensorMap {
  std::byte opaque[128];
};

/// A core's sections lie end to end in the code: the memory section, then that of each compute stream.
struct CoreCode {
  uint32_t first;
  uint32_t sizes[1 + kMaxStreams];
  uint32_t hot_pc;  // the memory section is cached from this µop on
};

/// In each rank's memory. Step numbers and counts wrap.
struct DeviceStatus {
  alignas(kLineBytes) uint32_t closings;       // ends of steps passed, summed over the rank's store units
  alignas(kLineBytes) uint32_t ending;         // an Ending
  alignas(kLineBytes) uint32_t rank_closings;  // with several ranks, the steps that each has ended, summed
};

/// The address of something on each rank, or null where it is not.
template <class T>
struct Replicas {
  T* on[kMaxRanks];
};

/// What a rank knows of all ranks, if there are several.
struct Peers {
  uint32_t rank, ranks;
  const Replicas<std::byte>* tensors;  // all that a store writes
  const Replicas<uint32_t>* dependencies;
  const Replicas<DeviceStatus>* statuses;
};

/// In mapped host memory, for each rank.
struct HostStatus {
  alignas(kLineBytes) uint32_t closed_steps;  // written by the device
  uint32_t ended_early;                       // likewise
  alignas(kLineBytes) uint32_t cancel;        // written by the host: an Ending
};

/// A waiting warp checks this often (0.2 ms) whether the launch has ended. A healthy wait is shorter.
constexpr uint32_t kCheckCycles = 400'000;

/// Units run only a few steps ahead of the latest to have closed, so a short ring keeps that one whole.
constexpr uint32_t kTracedSteps = 16;

/// The pattern of a swizzled copy starts on this many bytes.
constexpr uint32_t kSlotAlignment = 1024;

struct Launch {
  const LinkedTensor* tensors;
  const LinkedDependency* dependencies;
  const TensorMap* maps;  // one for each tensor, and in a wide program another, for its panels
  const Uop* code;
  const CoreCode* cores;
  DeviceStatus* status;
  HostStatus* host;
  UnitRecord* records;
  TraceEvent* trace;  // [kTracedSteps][cores][kUnitsPerCore][trace_events + 1]; the last takes any overflow
  uint32_t trace_events;
  uint32_t deadline_periods;  // of kCheckCycles
  uint32_t tensor_count, dependency_count;
  uint32_t slots, slot_bytes;
  uint32_t ring_bytes;        // of all the slots
  bool shares_slots;          // a packed tile takes only its own size of the ring
  uint32_t slots_offset;      // from the start of the arena
  uint32_t prefetch_tiles;    // how many tiles the prefetch warp may lead by, at most 32
  uint32_t prefetch_tile_ns;  // the time between its prefetches of kTileBytes
  uint32_t first_step, steps;
  uint32_t cluster;
  bool skips_host;  // the launch has one step, and closes it without touching host memory
  LinkedPools pools;
  Peers peers;
  /// If not null, each core counts its steps here, and the launch is the next one, whatever `first_step` is.
  /// So a CUDA graph can replay it.
  uint32_t* step_counts;
};

/// The kernel for several ranks has a row of its grid for each rank that is on its card.
struct RankLaunches {
  Launch rows[kMaxRanks];
};

constexpr uint32_t kBlockThreads = (kComputeWarps + 1 + kLoadUnits + kMaxStreams) * 32;

}  // namespace headrace::gpu
