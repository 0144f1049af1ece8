#include "runtime/cuda/service_kernels.h"

#include "ptx/copy.cuh"
#include "runtime/device.h"

namespace headrace::gpu {
namespace {

__global__ void fill_random(std::byte* data, Layout layout, uint64_t seed, float mean, float deviation) {
  for (uint64_t row = blockIdx.x; row < layout.total_rows(); row += gridDim.x) {
    std::byte* const start = data + row * layout.pitch();
    for (uint32_t col = threadIdx.x; col < layout.cols; col += blockDim.x) {
      const float value = random_value(seed, row * layout.cols + col, mean, deviation);
      if (layout.dtype == DType::kBf16) {
        reinterpret_cast<uint16_t*>(start)[col] = to_bf16(value);
      } else {
        reinterpret_cast<float*>(start)[col] = value;
      }
    }
  }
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

cudaError_t launch_fill_random(std::byte* data, const Layout& layout, uint64_t seed, float mean,
                               float deviation, cudaStream_t stream) {
  fill_random<<<2048, 256, 0, stream>>>(data, layout, seed, mean, deviation);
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
