// The kernels beside the interpreter. None does any of a program's arithmetic.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "formats/pack.h"
#include "runtime/device.h"

namespace headrace::gpu {

/// The launch may overlap the previous kernel, for which its own must then wait.
constexpr cudaLaunchAttribute kProgrammatic{.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                            .val = {.programmaticStreamSerializationAllowed = 1}};

/// Adds to the bits of `flaws`. The source's fields are on the card.
cudaError_t launch_packing(const formats::Packing& packing, uint32_t* flaws, cudaStream_t stream);

/// Copies a small matrix. Between two kernels, the copy engine would take several times as long. load_copy()
/// comes first, since a kernel's first launch may otherwise wait for the device.
cudaError_t load_copy();
cudaError_t launch_copy(ExternalBuffer to, ExternalBuffer from, uint32_t rows, uint32_t row_bytes,
                        cudaStream_t stream);

/// Reads cores * tiles_per_core tiles of kTileBytes into shared memory, as fast as the card can.
cudaError_t launch_read(const std::byte* data, uint32_t cores, uint32_t tiles_per_core, cudaStream_t stream);

}  // namespace headrace::gpu
