// Moving the sums of the tensor cores to and from panels. A warp has 16 rows of each *band*: a stream
// of 8 warps has one band, and a stream of 4 has two, whose sums lie end to end.
#pragma once

#include <cstdint>

#include "isa/gpu_handler.cuh"
#include "ptx/copy.cuh"
#include "ptx/warpgroup.cuh"

namespace headrace::ops {

constexpr uint32_t kWarpRows = kPanelRows / kComputeWarps;

/// A wgmma takes this much of a line at a time.
constexpr uint32_t kStepBytes = 32;

/// A warp's rows of a panel, by *pieces* of 32 bytes. In each, a thread has the elements that match its own
/// sums of a wgmma.
template <DType kType>
class WarpPanel {
 public:
  static constexpr uint32_t kPieces = kLineBytes / kStepBytes, kPieceSums = kStepBytes / bytes_of(kType) / 2;

  __device__ WarpPanel(const Tile& tile, uint32_t warp, uint32_t lane) : data_(tile.data) {
    const uint32_t row = warp * kWarpRows + (kType == DType::kBf16 ? lane % 16 : lane / 4);
    const uint32_t byte = kType == DType::kBf16 ? lane / 16 * kGranuleBytes : lane % 4 * sizeof(float2);
    own_ = row * kLineBytes + (byte ^ row % 8 * kGranuleBytes);
  }

  __device__ __forceinline__ ptx::Fragments fragments(uint32_t piece) const {
    return ptx::load_fragments(at(piece));
  }

  __device__ __forceinline__ void add_to(uint32_t piece, float* sums) const {
    const ptx::Fragments pairs = kType == DType::kBf16 ? fragments(piece) : ptx::Fragments{};
#pragma unroll
    for (uint32_t i = 0; i < kPieceSums / 2; ++i) {
      const float2 more = kType == DType::kBf16 ? ptx::unpack(pairs.at[i]) : pair_at(piece, i);
      sums[2 * i] += more.x;
      sums[2 * i + 1] += more.y;
    }
  }

  __device__ __forceinline__ void set(uint32_t piece, const float* sums) const {
    if constexpr (kType == DType::kBf16) {
      ptx::store_fragments(at(piece), {ptx::pack(sums[0], sums[1]), ptx::pack(sums[2], sums[3]),
                                       ptx::pack(sums[4], sums[5]), ptx::pack(sums[6], sums[7])});
    } else {
      pair_at(piece, 0) = {sums[0], sums[1]};
      pair_at(piece, 1) = {sums[2], sums[3]};
    }
  }

 private:
  __device__ std::byte* at(uint32_t piece) const { return data_ + (own_ ^ piece * kStepBytes); }

  __device__ float2& pair_at(uint32_t piece, uint32_t half) const {
    return *reinterpret_cast<float2*>(at(piece) + half * 8 * kLineBytes);
  }

  std::byte* data_;
  uint32_t own_;
};

/// With kGives, fills the panels of a result of `cols` columns from the sums. Otherwise adds as many to them.
template <bool kGives, DType kType, uint32_t kCount, class Context>
__device__ __forceinline__ void walk_panels(Context& context, float (&sums)[kCount], uint32_t cols) {
  using Panel = WarpPanel<kType>;
  constexpr uint32_t kBands = kComputeWarps / Context::kWarps, kBandSums = kCount / kBands;
#pragma unroll
  for (uint32_t first = 0; first < kBandSums; first += Panel::kPieces * Panel::kPieceSums) {
    if (2 * first >= cols) break;
    kGives ? context.await_result() : context.await_tiles(0, 1);
#pragma unroll
    for (uint32_t band = 0; band < kBands; ++band) {
      const Panel own(context.tile(0), band * Context::kWarps + context.warp(), ptx::opaque(context.lane()));
#pragma unroll
      for (uint32_t piece = 0; piece < Panel::kPieces; ++piece) {
        float* const some = &sums[band * kBandSums + first + piece * Panel::kPieceSums];
        kGives ? own.set(piece, some) : own.add_to(piece, some);
      }
    }
    kGives ? context.give_tile() : context.release_tiles(1);
  }
}

/// Lets the tensor cores see what the stream's threads have written to tiles.
template <class Context>
__device__ __forceinline__ void publish_tiles(Context& context) {
  ptx::fence_shared_for_copies();
  context.sync();
}

}  // namespace headrace::ops
