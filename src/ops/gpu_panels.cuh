// Moving the sums of the tensor cores to and from panels. A stream's 8 warps have 16 rows each.
#pragma once

#include <cstdint>

#include "isa/footprint.h"
#include "isa/gpu_handler.cuh"
#include "ptx/copy.cuh"
#include "ptx/warpgroup.cuh"

namespace headrace::ops {

constexpr uint32_t kWarpRows = kPanelRows / kComputeWarps;

/// A product takes this much of a line at a time.
constexpr uint32_t kStepBytes = 32;

/// For each panel that has some of the first `cols` columns: waits for it, calls `visit(pair, low, high)`
/// with each two neighbours among the thread's sums and their bytes in the panel, and calls `done`.
template <DType kType, uint32_t kCount, class Context, class Visit, class Done>
__device__ __forceinline__ void walk_panels(Context& context, float (&sums)[kCount], uint32_t cols,
                                            Visit visit, Done done) {
  constexpr uint32_t kCols = panel(kType).cols, kBytes = bytes_of(kType);
  const uint32_t row = context.warp() * kWarpRows + context.lane() / 4;
  const uint32_t own = row * kLineBytes + (context.lane() % 4 * 2 * kBytes ^ row % 8 * kGranuleBytes);
#pragma unroll
  for (uint32_t first = 0; first < 2 * kCount; first += kCols) {
    if (first >= cols) break;
    context.await_tiles(0, 1);
    std::byte* const data = context.tile(0).data;
#pragma unroll
    for (uint32_t col = 0; col < kCols; col += 8) {
      float* const four = &sums[(first + col) / 2];
      std::byte* const top = data + (own ^ col * kBytes);
      visit(top, four[0], four[1]);
      visit(top + 8 * kLineBytes, four[2], four[3]);
    }
    done();
  }
}

template <DType kType, uint32_t kCount, class Context>
__device__ __forceinline__ void add_panels(Context& context, float (&sums)[kCount], uint32_t cols) {
  const auto add = [](const std::byte* pair, float& low, float& high) {
    const float2 more = kType == DType::kBf16 ? ptx::unpack(*reinterpret_cast<const uint32_t*>(pair))
                                              : *reinterpret_cast<const float2*>(pair);
    low += more.x;
    high += more.y;
  };
  walk_panels<kType>(context, sums, cols, add, [&] { context.release_tiles(1); });
}

template <DType kType, uint32_t kCount, class Context>
__device__ __forceinline__ void give_panels(Context& context, float (&sums)[kCount], uint32_t cols) {
  const auto write = [](std::byte* pair, float low, float high) {
    if constexpr (kType == DType::kBf16) {
      *reinterpret_cast<uint32_t*>(pair) = ptx::pack(low, high);
    } else {
      *reinterpret_cast<float2*>(pair) = {low, high};
    }
  };
  walk_panels<kType>(context, sums, cols, write, [&] { context.give_tile(); });
}

/// Lets the tensor cores see what the stream's threads have written to tiles.
template <class Context>
__device__ __forceinline__ void publish_tiles(Context& context) {
  ptx::fence_shared_for_copies();
  context.sync();
}

}  // namespace headrace::ops
