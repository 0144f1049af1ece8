#pragma once

#include <chrono>
#include <cstdint>

namespace headrace::async {

struct Options {
  /// Warps, of which an SM takes up to 16, or threads. Zero means 8 for each SM, or one for each processor.
  uint32_t executors = 0;
  /// For the frames of all tasks.
  uint64_t arena_bytes = uint64_t{64} << 20;
  /// Each executor's buffers for bulk copies: up to 16, of a multiple of 128 bytes.
  uint32_t slots = 0;
  uint32_t slot_bytes = 4096;
  /// A run that takes longer ends, with a report of what its tasks waited for.
  std::chrono::milliseconds deadline = std::chrono::seconds(20);
};

}  // namespace headrace::async
