#include "runtime/cuda/service_kernels.h"

#include "formats/pack_atom.h"
#include "ptx/copy.cuh"

namespace headrace::gpu {
namespace {

__global__ void pack(const __grid_constant__ formats::Packing packing, uint32_t* flaws) {
  const uint64_t atom = uint64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const uint32_t own = atom < packing.atoms ? formats::pack_atom(packing, atom) : 0;
  if (own != 0) atomicOr(flaws, own);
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
