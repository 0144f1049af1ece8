// The contract of a GPU handler. It is the struct `Gpu` within an operator, which has
//
//   template <class Context> static void run(Context&, const Op& uop);
//
// and all threads of a stream call `run` together, once its operands are in the arena. The context has
//
//   kWarps, kThreads                     the size of the stream
//   kManyRows                            whether the kernel is for many rows, as all but the decode one are
//   thread(), warp(), lane()             the caller's position in the stream
//   sync()                               a barrier among its threads; another follows the handler
//   reg(index)                           a register of the stream
//   slots()                              how many tiles the core can hold at least
//   view(place)                          an operand, as a View
//   fused(), uop(ahead)                  how many more µops it must do, and those; see ops/epilogue.h
//   next_tile(), release_tile()          each warp takes every Tile in turn, and releases it when read
//
// A handler with `static constexpr bool kAwaitsOperands = true` is called sooner, so that it can work out its
// addresses while the operands are on their way. Each warp must then call await_operands() before it touches
// the arena, or waits for or releases a tile. A second call does nothing.
//
// A handler that says so in takes() may hold several tiles. They are counted from the oldest that it holds.
//
//   peek_tiles().resolve()               the next two, as TilesAhead, without a wait. Arithmetic that goes
//                                        between the two calls hides their latency
//   have_landed(first, count)            in lane i, whether the i-th of some has, or else the last
//   await_tiles(first, count)            waits for some of them
//   tile(number)                         one that has landed; the handler may write to it
//   is_cut_short(number)                 whether one that has landed is the only tile of a load.picked whose
//                                        slab is absent. A weave that `skips` has then ended with this round
//   release_tiles(count)                 the oldest, once nothing reads them, the tensor cores included
//   await_result(), give_tile()          before and after filling tile 0 with a panel of the result
//   give_tile()                          also in place of releasing a tile that a store.picked writes back
//
// In a wide kernel, a Context::TileRun takes the place of those calls until its end(). It is quicker, and may
// release tiles out of order. Each lane may give its own `number`, which counts from the first tile not
// passed.
//
//   next()                               the tiles in turn, whether or not they have landed
//   has_landed(number), await(number)
//   release(number, takes_part)          exactly one lane of each warp releases each tile
//   pass(count)                          goes past tiles that are all released
//
// A handler waits for nothing else and forms no global address. If the launch ends early, sync() and
// the waits for tiles do not return.
#pragma once

#include <cstddef>
#include <cstdint>

#include "isa/operator.h"
#include "ptx/matrix.cuh"
#include "ptx/memory.cuh"
#include "ptx/warp.cuh"

namespace headrace {

using ptx::kAllLanes;
using ptx::kWarpSize;
using ptx::lane_id;

constexpr uint32_t kLineGranules = kLineBytes / kGranuleBytes;

/// One row of a place or of a tile, by granules.
struct Row {
  const std::byte* start;
  uint32_t line_stride;
  uint32_t swizzle;

  __device__ const std::byte* granule(uint32_t number) const {
    return start + number / kLineGranules * line_stride + (number % kLineGranules ^ swizzle) * kGranuleBytes;
  }
};

/// A slot holds the first line of each of a tile's rows, then the second of each, and so on. Within the
/// n-th of all those lines, granule g is at g ^ n % 8, which keeps a fragment's rows in different banks.
struct Tile {
  std::byte* data;

  /// For a tile whose height is a multiple of 8.
  __device__ Row row(uint32_t number, uint32_t height) const {
    return {data + number * kLineBytes, height * kLineBytes, number % kLineGranules};
  }

  /// For a tile of one row.
  __device__ const std::byte* granule(uint32_t number) const {
    return data + (number ^ number / kLineGranules % kLineGranules) * kGranuleBytes;
  }

  /// Likewise.
  __device__ float bf16_at(uint32_t col) const {
    return from_bf16(reinterpret_cast<const uint16_t*>(granule(col / 8))[col % 8]);
  }
};

/// The next two tiles of a stream. One may be read once it has landed.
struct TilesAhead {
  uint32_t missing;  // bit i: tile i had not landed
  Tile tiles[2];

  __device__ bool have_landed(uint32_t count) const { return (missing & (2 * count - 1)) == 0; }
};

/// A place. Its floats are read and written as float32, singly or in aligned runs of two or four.
struct View {
  std::byte* data;
  uint32_t pitch;
  bool is_bf16;

  template <class T>
  __device__ T* as(uint32_t row = 0) const {
    return reinterpret_cast<T*>(data + row * pitch);
  }

  __device__ Row row(uint32_t number) const { return {as<std::byte>(number), kLineBytes, 0}; }

  __device__ float get(uint32_t row, uint32_t col) const {
    return is_bf16 ? from_bf16(as<uint16_t>(row)[col]) : as<float>(row)[col];
  }

  __device__ void set(uint32_t row, uint32_t col, float value) const {
    if (is_bf16) {
      as<uint16_t>(row)[col] = static_cast<uint16_t>(ptx::pack(value, 0));
    } else {
      as<float>(row)[col] = value;
    }
  }

  __device__ float2 get2(uint32_t row, uint32_t col) const {
    return is_bf16 ? ptx::unpack(as<uint32_t>(row)[col / 2]) : as<float2>(row)[col / 2];
  }

  __device__ void set2(uint32_t row, uint32_t col, float2 values) const {
    if (is_bf16) {
      as<uint32_t>(row)[col / 2] = ptx::pack(values.x, values.y);
    } else {
      as<float2>(row)[col / 2] = values;
    }
  }

  __device__ float4 get4(uint32_t row, uint32_t col) const {
    if (!is_bf16) return as<float4>(row)[col / 4];
    const uint2 pairs = as<uint2>(row)[col / 4];
    const float2 low = ptx::unpack(pairs.x), high = ptx::unpack(pairs.y);
    return {low.x, low.y, high.x, high.y};
  }

  __device__ void set4(uint32_t row, uint32_t col, float4 values) const {
    if (is_bf16) {
      as<uint2>(row)[col / 4] = {ptx::pack(values.x, values.y), ptx::pack(values.z, values.w)};
    } else {
      as<float4>(row)[col / 4] = values;
    }
  }
};

/// Combines a value over the lanes that differ only in the bits from `kFrom` up, in a fixed order.
template <uint32_t kFrom = 1, class T, class Combine>
__device__ __forceinline__ T across_lanes(T value, Combine combine) {
#pragma unroll
  for (uint32_t bit = kFrom; bit < kWarpSize; bit *= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, bit));
  return value;
}

template <uint32_t kFrom = 1>
__device__ __forceinline__ float lanes_sum(float value) {
  return across_lanes<kFrom>(value, [](float a, float b) { return a + b; });
}

template <uint32_t kFrom = 1>
__device__ __forceinline__ float lanes_max(float value) {
  return across_lanes<kFrom>(value, [](float a, float b) { return fmaxf(a, b); });
}

/// Divides `threads` threads, a power of two, among `items` items in equal teams whose size is a power of
/// two. With more items than threads, each thread is a team and takes every count()-th item.
class Teams {
 public:
  __device__ Teams(uint32_t threads, uint32_t items) : threads_(threads), shift_(shift_for(threads, items)) {}

  __device__ uint32_t size() const { return 1U << shift_; }
  __device__ uint32_t count() const { return threads_ >> shift_; }
  __device__ uint32_t team_of(uint32_t thread) const { return thread >> shift_; }
  __device__ uint32_t rank_of(uint32_t thread) const { return thread & (size() - 1); }

 private:
  __device__ static uint32_t shift_for(uint32_t threads, uint32_t items) {
    return max(0, __clz(static_cast<int>(items - 1)) - __clz(static_cast<int>(threads - 1)));
  }

  uint32_t threads_, shift_;
};

/// Divides the cells of a matrix among a stream's threads. It is one loop, since for most µops the branches
/// of a second would take longer than the arithmetic.
template <class Context, class Visit>
__device__ __forceinline__ void for_each_cell(Context& context, uint32_t rows, uint32_t cols, Visit visit) {
  const uint32_t shift = 32 - __clz(static_cast<int>(cols - 1));
#pragma unroll 1
  for (uint32_t cell = context.thread(); cell < rows << shift; cell += Context::kThreads) {
    const uint32_t col = cell & ((1U << shift) - 1);
    if (col < cols) visit(cell >> shift, col);
  }
}

}  // namespace headrace
