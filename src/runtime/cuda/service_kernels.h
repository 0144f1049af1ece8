// The two kernels beside the interpreter. Neither has a part in running a program.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "isa/layout.h"

namespace headrace::gpu {

cudaError_t launch_fill_random(std::byte* data, const Layout& layout, uint64_t seed, float mean,
                               float deviation, cudaStream_t stream);

/// Reads cores * tiles_per_core tiles of kTileBytes into shared memory, as fast as the card can.
cudaError_t launch_read(const std::byte* data, uint32_t cores, uint32_t tiles_per_core, cudaStream_t stream);

}  // namespace headrace::gpu
