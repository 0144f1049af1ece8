#include "cuda/lone.h"

#include "ops/all_handlers.cuh"
#include "ops/handler_set.cuh"

namespace headrace::gpu {

extern __shared__ __align__(1024) std::byte lone_memory[];

namespace {

template <uint32_t kStreamWarps>
struct LoneStream {
  static constexpr uint32_t kWarps = kStreamWarps, kThreads = kWarps * kWarpSize;
  static constexpr Tier kTier = Tier::kDecode;
  static constexpr bool kManyRows = false, kHasSlots = true;

  const LoneLaunch& launch;
  uint32_t taken = 0;

  __device__ static uint32_t thread() { return threadIdx.x; }
  __device__ static uint32_t warp() { return threadIdx.x / kWarpSize; }
  __device__ static uint32_t lane() { return lane_id(); }
  __device__ static void sync() { __syncthreads(); }
  __device__ static void await_operands() {}
  __device__ static uint32_t fused() { return 0; }
  __device__ Uop uop(uint32_t /*ahead*/) const { return launch.uop; }
  __device__ uint32_t slots() const { return launch.slots; }
  __device__ int32_t reg(uint32_t index) const { return launch.registers[index]; }
  __device__ View view(Place place) const {
    return {lone_memory + launch.slots * kTileBytes + place.offset(), place.pitch(),
            place.dtype() == DType::kBf16};
  }
  __device__ Tile tile(uint32_t number) const {
    return {lone_memory + (taken + number) % launch.slots * kTileBytes};
  }
  __device__ Tile next_tile() const { return tile(0); }
  __device__ void release_tiles(uint32_t count) { taken += count; }
  __device__ void release_tile() { release_tiles(1); }
  __device__ void give_tile() { release_tiles(1); }

  /// Every tile has landed from the start.
  struct Peek {
    TilesAhead ahead;

    __device__ TilesAhead resolve() const { return ahead; }
  };
  __device__ Peek peek_tiles() const { return {{0, {tile(0), tile(1)}}}; }
  __device__ static bool have_landed(uint32_t /*first*/, uint32_t /*count*/) { return true; }
  __device__ static void await_tiles(uint32_t /*first*/, uint32_t /*count*/) {}
};

template <uint32_t kWarps>
__global__ void __launch_bounds__(kWarps* kWarpSize) run(const __grid_constant__ LoneLaunch launch) {
  const auto copy = [&](std::byte* to, const std::byte* from) {
    for (uint32_t i = threadIdx.x; i < launch.bytes / kGranuleBytes; i += blockDim.x)
      reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(from)[i];
  };
  copy(lone_memory, launch.memory);
  __syncthreads();
  LoneStream<kWarps> stream{launch};
  ops::HandlerSet<ops::BuiltIn>::run(stream, launch.uop);
  __syncthreads();
  copy(launch.memory, lone_memory);
}

template <uint32_t kWarps>
cudaError_t launch_on(const LoneLaunch& launch, cudaStream_t stream) {
  const auto kernel = run<kWarps>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(launch.bytes));
  kernel<<<1, kWarps * kWarpSize, launch.bytes, stream>>>(launch);
  return cudaGetLastError();
}

}  // namespace

cudaError_t launch_alone(const LoneLaunch& launch, uint32_t warps, cudaStream_t stream) {
  return warps == kComputeWarps ? launch_on<kComputeWarps>(launch, stream)
                                : launch_on<kComputeWarps / kMaxStreams>(launch, stream);
}

}  // namespace headrace::gpu
