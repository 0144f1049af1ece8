// A kernel that runs one compute µop by itself. It has no barrier but the handler's own, and none of the
// runtime's acquire and release flags, which compute-sanitizer's racecheck cannot follow.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "isa/uop.h"

namespace headrace::gpu {

struct LoneLaunch {
  Uop uop;
  int32_t registers[kRegisters] = {};
  std::byte* memory = nullptr;  // `slots` tiles, which are taken round and round, and then the arena
  uint32_t slots = 0, bytes = 0;
};

/// Copies `memory` in, runs the µop on a stream of 4 or 8 warps, and copies it back.
cudaError_t launch_alone(const LoneLaunch& launch, uint32_t warps, cudaStream_t stream);

}  // namespace headrace::gpu
