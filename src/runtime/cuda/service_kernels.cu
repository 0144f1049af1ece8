#include "runtime/cuda/service_kernels.h"

#include "formats/pack_atom.h"
#include "ptx/copy.cuh"
#include "ptx/grid.cuh"

namespace headrace::gpu {
namespace {

__global__ void pack(const __grid_constant__ formats::Packing packing, uint32_t* flaws) {
  const uint64_t atom = uint64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const uint32_t own = atom < packing.atoms ? formats::pack_atom(packing, atom) : 0;
  if (own != 0) atomicOr(flaws, own);
}

/// A thread takes a byte, since the arrays are small and may lie anywhere.
__global__ void copy_rows(ExternalBuffer to, ExternalBuffer from, uint32_t rows, uint32_t row_bytes) {
  const uint32_t number = blockIdx.x * blockDim.x + threadIdx.x;
  const uint64_t row = number / row_bytes, byte = number % row_bytes;
  ptx::admit_next_kernel();
  ptx::await_previous_kernel();
  if (row < rows) to.data[row * to.pitch + byte] = from.data[row * from.pitch + byte];
}

constexpr uint32_t kReadDepth = 4;

__global__ void read_tiles(const std::byte* data, uint32_t tiles) {
  extern __shared__ __align__(128) std::byte slots[];
  __shared__ ptx::Mbarrier landed[kReadDepth];
  for (ptx::Mbarrier& barrier : landed) barrier.init(1);
  ptx::fence_shared_for_copies();
  for (uint32_t tile = 0; tile < tiles + kReadDepth; ++tile) {
    const uint32_t slot = tile % kReadDepth;
    while (!landed[slot].try_wait(tile / kReadDepth - 1)) {
    }
    if (tile >= tiles) continue;
    landed[slot].arrive_and_expect(kTileBytes);
    ptx::copy_bytes(slots + size_t{slot} * kTileBytes,
                    data + (uint64_t{tile} * gridDim.x + blockIdx.x) * kTileBytes, kTileBytes, landed[slot],
                    ptx::cache_policy(true));
  }
}

}  // namespace

cudaError_t launch_packing(const formats::Packing& packing, uint32_t* flaws, cudaStream_t stream) {
  constexpr uint64_t kThreads = 64;
  pack<<<ceil_div(packing.atoms, kThreads), kThreads, 0, stream>>>(packing, flaws);
  return cudaGetLastError();
}

cudaError_t load_copy() {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, copy_rows);
}

cudaError_t launch_copy(ExternalBuffer to, ExternalBuffer from, uint32_t rows, uint32_t row_bytes,
                        cudaStream_t stream) {
  constexpr uint32_t kThreads = 512;
  cudaLaunchAttribute attribute = kProgrammatic;
  const cudaLaunchConfig_t config{.gridDim = ceil_div(rows * row_bytes, kThreads),
                                  .blockDim = kThreads,
                                  .stream = stream,
                                  .attrs = &attribute,
                                  .numAttrs = 1};
  return cudaLaunchKernelEx(&config, copy_rows, to, from, rows, row_bytes);
}

cudaError_t launch_read(const std::byte* data, uint32_t cores, uint32_t tiles_per_core, cudaStream_t stream) {
  // Over half of an SM's shared memory, so that no two blocks share one.
  constexpr int kSharedBytes = 2 * kReadDepth * kTileBytes;
  const cudaError_t status =
      cudaFuncSetAttribute(read_tiles, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  if (status != cudaSuccess) return status;
  read_tiles<<<cores, 1, kSharedBytes, stream>>>(data, tiles_per_core);
  return cudaGetLastError();
}

}  // namespace headrace::gpu
