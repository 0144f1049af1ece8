// y = 2x + 1, a tile at a time through each warp's slots: as tasks, and with explicit barriers.
#pragma once

#include "measure.cuh"

namespace headrace::bench {

struct Stream {
  const float4* x;
  float4* y;
  uint32_t tiles, tile_size;  // in float4
};

__device__ inline void transform(float4& v) { v = {2 * v.x + 1, 2 * v.y + 1, 2 * v.z + 1, 2 * v.w + 1}; }

/// `Coroutine` says where the frame is.
template <class Coroutine>
HEADRACE_ASYNC Coroutine carry(Stream stream, uint32_t first, uint32_t step) {
  Slot slot = co_await Slot::acquire();
  for (size_t tile = first; tile < stream.tiles; tile += step) {
    co_await slot.load_constant(std::span(stream.x + tile * stream.tile_size, stream.tile_size));
    co_await for_each(stream.tile_size, [data = slot.data<float4>()](uint32_t i) { transform(data[i]); });
    co_await slot.store(std::span(stream.y + tile * stream.tile_size, stream.tile_size));
  }
}

/// A task for each slot from `slot` on.
template <class Coroutine>
HEADRACE_ASYNC Task<> pipeline(Stream stream, uint32_t slot, uint32_t slots) {
  if (slot == slots) co_return;
  const uint32_t first = slot * executor_count() + executor_index();
  co_await when_all(carry<Coroutine>(stream, first, slots * executor_count()),
                    pipeline<Coroutine>(stream, slot + 1, slots));
}

static __global__ void __launch_bounds__(512, 1) explicit_pipeline(Stream stream, uint32_t slots) {
  // NOLINTNEXTLINE(bugprone-dynamic-static-initializers): shared memory has no initialiser
  __shared__ ptx::Mbarrier barriers[async::detail::kMaxWarps][async::detail::kMaxSlots];
  const uint32_t warp = ptx::from_lane(0, threadIdx.x / ptx::kWarpSize), warps = blockDim.x / ptx::kWarpSize;
  const uint32_t first = blockIdx.x * warps + warp, step = gridDim.x * warps;
  const uint32_t size = stream.tile_size, bytes = size * sizeof(float4);
  float4* const ring = reinterpret_cast<float4*>(async::detail::block_memory) + warp * slots * size;
  const auto request = [&](uint32_t slot, size_t tile) {
    if (tile >= stream.tiles) return;
    ptx::as_one([&] {
      ptx::fence_shared_for_copies();
      barriers[warp][slot].arrive_and_expect(bytes);
      ptx::copy_bytes(ring + slot * size, stream.x + tile * size, bytes, barriers[warp][slot],
                      ptx::cache_policy(false));
    });
  };

  for (uint32_t slot = 0; slot < slots; ++slot) {
    ptx::as_one([&] { barriers[warp][slot].init(1); });
    request(slot, first + slot * step);
  }
  for (size_t tile = first, turn = 0; tile < stream.tiles; tile += step, ++turn) {
    const uint32_t slot = static_cast<uint32_t>(turn) % slots, phase = static_cast<uint32_t>(turn) / slots;
    float4* const data = ring + slot * size;
    while (!ptx::all(barriers[warp][slot].try_wait(phase))) {
    }
    for (uint32_t i = ptx::lane_id(); i < size; i += ptx::kWarpSize) transform(data[i]);
    ptx::as_one([&] {
      ptx::fence_shared_for_copies();
      ptx::store_bytes(stream.y + tile * size, data, bytes);
      ptx::await_sources();
    });
    request(slot, tile + slots * step);
  }
}

static __global__ void fill(float* x, size_t count) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    x[i] = static_cast<float>(mix(i) >> 42);
}

/// Clears y as it goes.
static __global__ void check_result(const float* x, float* y, size_t count, uint32_t* errors) {
  bool is_right = true;
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    is_right &= std::exchange(y[i], 0) == 2 * x[i] + 1;
  }
  if (!is_right) *errors = 1;
}

/// Says whether every result was right.
inline bool compare_pipelines(gpu::Card& card) {
  constexpr size_t kBytes = size_t{4} << 30, kCount = kBytes / sizeof(float);
  const gpu::Allocation x(card, kBytes, Residence::kDevice), y(card, kBytes, Residence::kDevice);
  const gpu::Allocation errors(card, sizeof(uint32_t), Residence::kHost);
  const uint32_t sms = card.machine().cores;
  fill<<<8 * sms, 256, 0, card.stream()>>>(x.get<float>(), kCount);
  card.synchronize();
  // A stream stops at its last whole tile.
  const auto rate = [&](const Stream& stream, auto run) {
    const size_t count = size_t{stream.tiles} * stream.tile_size * (sizeof(float4) / sizeof(float));
    const double ms = median_ms(run);
    check_result<<<8 * sms, 256, 0, card.stream()>>>(x.get<float>(), y.get<float>(), count,
                                                     errors.get<uint32_t>());
    card.synchronize();
    return 2e-6 * static_cast<double>(count * sizeof(float)) / ms;
  };

  fmt::print(
      "pipeline, in GB/s read and written; {} registers as tasks, {} with barriers\n"
      "warps slots KiB  tasks barriers ratio  global frames\n",
      registers_of<pipeline<LocalTask<>>>(),
      attributes_of(reinterpret_cast<const void*>(explicit_pipeline)).numRegs);
  constexpr std::array<std::array<uint32_t, 3>, 8> kShapes{
      {{8, 2, 4}, {8, 2, 8}, {16, 1, 8}, {6, 2, 16}, {8, 1, 16}, {4, 1, 32}, {6, 1, 32}, {4, 1, 48}}};
  for (const auto [warps, slots, kib] : kShapes) {
    const uint32_t bytes = kib * 1024, shared_bytes = warps * slots * bytes;
    const Stream stream{x.get<float4>(), y.get<float4>(), static_cast<uint32_t>(kBytes / bytes), bytes / 16};
    Runtime runtime({.executors = warps * sms, .slots = slots, .slot_bytes = bytes, .deadline = kDeadline});
    const double tasks =
        rate(stream, [&] { runtime.block_on_each<pipeline<LocalTask<>>>(stream, 0U, slots); });
    gpu::check(cudaFuncSetAttribute(explicit_pipeline, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    static_cast<int>(shared_bytes)),
               "to load a kernel");
    const double barriers = rate(
        stream, [&] { explicit_pipeline<<<sms, warps * 32, shared_bytes, card.stream()>>>(stream, slots); });
    const double global = rate(stream, [&] { runtime.block_on_each<pipeline<Task<>>>(stream, 0U, slots); });
    fmt::print("{:5} {:5} {:3} {:6.0f} {:8.0f} {:5.2f} {:7.0f}\n", warps, slots, kib, tasks, barriers,
               tasks / barriers, global);
  }
  return *errors.get<uint32_t>() == 0;
}

}  // namespace headrace::bench
