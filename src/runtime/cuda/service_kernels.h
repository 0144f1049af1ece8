// The two kernels beside the interpreter. Neither has a part in running a program.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "formats/pack.h"

namespace headrace::gpu {

/// Adds to the bits of `flaws`. The source's fields are on the card.
cudaError_t launch_packing(const formats::Packing& packing, uint32_t* flaws, cudaStream_t stream);

/// Reads cores * tiles_per_core tiles of kTileBytes into shared memory, as fast as the card can.
cudaError_t launch_read(const std::byte* data, uint32_t cores, uint32_t tiles_per_core, cudaStream_t stream);

}  // namespace headrace::gpu
