#pragma once

#include <cfloat>

#include "isa/address.h"
#include "isa/gpu_handler.cuh"
#include "ops/attention/gpu_products.cuh"
#include "ops/attention/op.h"

namespace headrace::ops {

/// One warp's running softmax over blocks of 16 keys. Everything is transposed, with keys or dimensions
/// down and the 8 heads across, since that is the narrow side of an mma. A lane holds two heads:
/// 2 * (lane % 4) and the next.
template <uint32_t kHead, DType kType>
class WarpAttention {
 public:
  static constexpr uint32_t kResultFloats = kHead + 4;  // a head's output, largest score and sum of weights

  __device__ __forceinline__ WarpAttention(const Row& q, uint32_t heads, float scale, uint32_t lane)
      : lane_(lane), scale_(scale * 1.44269504F), products_(q, heads, lane) {}

  /// The rows of a block that a lane passes to `add`. Those outside [first, last) are swapped for one
  /// inside, so that whatever they hold is never read.
  __device__ uint32_t key_row(int32_t first, int32_t last) const { return clamp(lane_ % 16, first, last); }
  __device__ uint32_t value_row(int32_t first, int32_t last) const {
    return clamp(Products::value_row(lane_), first, last);
  }

  /// Takes in the keys [first, last) of a block, which must be at least one. The values start at a granule
  /// of their rows.
  __device__ __forceinline__ void add(const Row& keys, const Row& values, uint32_t granule, int32_t first,
                                      int32_t last) {
    const float4 dots = products_.dots(keys, lane_);
    const auto key = static_cast<int32_t>(lane_ / 4);
    const auto scores = [&](int32_t at, float left, float right) {
      return at >= first && at < last ? float2{left * scale_, right * scale_} : float2{-INFINITY, -INFINITY};
    };
    const float2 top = scores(key, dots.x, dots.y);
    const float2 bottom = scores(key + 8, dots.z, dots.w);

    const float2 largest{fmaxf(largest_.x, lanes_max<4>(fmaxf(top.x, bottom.x))),
                         fmaxf(largest_.y, lanes_max<4>(fmaxf(top.y, bottom.y)))};
    const auto weights = [&](float2 score) {
      return float2{exp2f(score.x - largest.x), exp2f(score.y - largest.y)};
    };
    const float2 decay = weights(largest_), top_weights = weights(top), bottom_weights = weights(bottom);
    largest_ = largest;
    total_ = {total_.x * decay.x + top_weights.x + bottom_weights.x,
              total_.y * decay.y + top_weights.y + bottom_weights.y};

    const uint32_t left = ptx::transpose(Products::pack(top_weights));
    const uint32_t right = ptx::transpose(Products::pack(bottom_weights));
#pragma unroll
    for (float4& out : out_) out = {out.x * decay.x, out.y * decay.y, out.z * decay.x, out.w * decay.y};
    Products::add_values(out_, values, granule, left, right, lane_);
  }

  /// Writes [heads][kResultFloats].
  __device__ __forceinline__ void write(float* results, uint32_t heads) const {
    const float2 total{lanes_sum<4>(total_.x), lanes_sum<4>(total_.y)};
#pragma unroll
    for (uint32_t side = 0; side < 2; ++side) {
      const uint32_t head = 2 * (lane_ % 4) + side;
      if (head >= heads) break;
      float* const result = results + head * kResultFloats;
#pragma unroll
      for (uint32_t i = 0; i < kSteps; ++i) {
        result[16 * i + Products::dimension(lane_, 0)] = side == 0 ? out_[i].x : out_[i].y;
        result[16 * i + Products::dimension(lane_, 1)] = side == 0 ? out_[i].z : out_[i].w;
      }
      if (lane_ >= 4) continue;
      *reinterpret_cast<float2*>(result + kHead) =
          side == 0 ? float2{largest_.x, total.x} : float2{largest_.y, total.y};
    }
  }

 private:
  using Products = BlockProducts<kHead, kType>;
  static constexpr uint32_t kSteps = kHead / 16;

  __device__ static uint32_t clamp(uint32_t row, int32_t first, int32_t last) {
    return min(max(static_cast<int32_t>(row), first), last - 1);
  }

  uint32_t lane_;
  float scale_;  // to base 2
  Products products_;
  float4 out_[kSteps] = {};
  float2 largest_{-INFINITY, -INFINITY};
  float2 total_{};  // of this lane's keys only
};

/// Blocks of 16 positions go round the warps, the fresh keys last, and the warps' results are then merged.
struct Attention::Gpu {
  template <class Context>
  __device__ __forceinline__ static void run(Context& context, const Attention& uop) {
    if (uop.head == 64) {
      attend<64>(context, uop, uop.variant == kPart);
    } else {
      attend<128>(context, uop, uop.variant == kPart);
    }
  }

 private:
  template <uint32_t kHead, class Context>
  __device__ __forceinline__ static void attend(Context& context, const Attention& uop, bool is_part) {
    auto* const results = context.view(uop.scratch).template as<float>();
    if (uop.k.dtype() == DType::kFp8) [[unlikely]] {
      attend_in_warp<kHead, DType::kFp8>(context, uop, results);
    } else {
      attend_in_warp<kHead, DType::kBf16>(context, uop, results);
    }
    context.sync();
    merge<kHead>(context, results, uop.cols / kHead, context.view(uop.out), is_part);
  }

  template <uint32_t kHead, DType kType, class Context>
  __device__ __forceinline__ static void attend_in_warp(Context& context, const Attention& uop,
                                                        float* results) {
    using Warp = WarpAttention<kHead, kType>;
    const uint32_t heads = uop.cols / kHead;
    const int32_t first = max(context.reg(uop.first), 0), last = max(context.reg(uop.last), 0);
    const uint32_t query = min(static_cast<uint32_t>(context.reg(uop.row)), uop.rows - 1);
    const auto fresh = static_cast<int32_t>(uop.fresh);

    Warp warp(context.view(uop.q).row(query), heads, uop.scale, context.lane());
    add_pages(context, warp, first, last);
    if (fresh != 0 && context.warp() == ceil_div<uint32_t>(last, kWarpKeys) % Context::kWarps) {
      warp.add(context.view(uop.k).row(query + warp.key_row(0, fresh)),
               context.view(uop.v).row(query + warp.value_row(0, fresh)), 0, 0, fresh);
    }
    warp.write(results + context.warp() * heads * Warp::kResultFloats, heads);
  }

  /// Each turn takes one page or several, in which a warp has at most one block.
  template <uint32_t kHead, DType kType, class Context>
  __device__ __forceinline__ static void add_pages(Context& context, WarpAttention<kHead, kType>& warp,
                                                   int32_t first, int32_t last) {
    constexpr uint32_t kPageRows = attention_tile(kHead).rows, kPageBlocks = kPageRows / kWarpKeys;
    constexpr uint32_t kKeyBytes = kHead * bytes_of(kType);
    // Two streams share the slots, so one that held several could wait for the other for ever.
    constexpr uint32_t kTurnPages = Context::kWarps == kComputeWarps ? pages_at_once(kType, kHead) : 1;
    const PageRange pages = pages_of(first, last, kPageRows);
    const uint32_t end = pages.first + pages.count;
#pragma unroll 1
    for (uint32_t page = pages.first; page < end; page += kTurnPages) {
      const uint32_t count = kTurnPages == 1 ? 1 : min(kTurnPages, end - page), rows = count * kPageRows;
      Tile tile{};
      if constexpr (kTurnPages == 1) {
        tile = context.next_tile();
      } else {
        context.await_tiles(0, count);
      }
      uint32_t row = (context.warp() - page * kPageBlocks) % Context::kWarps * kWarpKeys;
      const auto start = static_cast<int32_t>(page * kPageRows + min(row, rows - 1));
      const int32_t from = first - start, to = last - start;
      if (row < rows && from < static_cast<int32_t>(kWarpKeys) && to > 0) {
        if constexpr (kTurnPages != 1) {
          tile = context.tile(row / kPageRows);
          row %= kPageRows;
        }
        Row values = tile.row(row + warp.value_row(from, to), kPageRows);
        values.start += kKeyBytes / kLineBytes * values.line_stride;
        warp.add(tile.row(row + warp.key_row(from, to), kPageRows), values,
                 kKeyBytes % kLineBytes / kGranuleBytes, from, to);
      }
      kTurnPages == 1 ? context.release_tile() : context.release_tiles(count);
    }
  }

  template <uint32_t kHead, class Context>
  __device__ __forceinline__ static void merge(Context& context, const float* results, uint32_t heads,
                                               const View& out, bool is_part) {
    constexpr uint32_t kResultFloats = WarpAttention<kHead, DType::kBf16>::kResultFloats;
#pragma unroll 1
    for (uint32_t col = 2 * context.thread(); col < heads * kHead; col += 2 * Context::kThreads) {
      float2 scales[Context::kWarps],
          parts[Context::kWarps];  // scales: the largest score and the sum of weights
      float largest = -FLT_MAX;    // finite, so that a part with no keys has weights of zero
#pragma unroll
      for (uint32_t warp = 0; warp < Context::kWarps; ++warp) {
        const float* result = results + (warp * heads + col / kHead) * kResultFloats;
        scales[warp] = *reinterpret_cast<const float2*>(result + kHead);
        parts[warp] = *reinterpret_cast<const float2*>(result + col % kHead);
        largest = fmaxf(largest, scales[warp].x);
      }
      float total = 0;
      float2 sum{};
#pragma unroll
      for (uint32_t warp = 0; warp < Context::kWarps; ++warp) {
        const float weight = exp2f(scales[warp].x - largest);
        total += weight * scales[warp].y;
        sum = {sum.x + weight * parts[warp].x, sum.y + weight * parts[warp].y};
      }
      const float scale = total == 0 ? 0 : __fdividef(1, total);
      if (!is_part) {
        out.as<uint32_t>()[col / 2] = ptx::pack(sum.x * scale, sum.y * scale);
        continue;
      }
      float* const head = out.as<float>() + col / kHead * part_cols(kHead);
      *reinterpret_cast<float2*>(head + col % kHead) = {sum.x * scale, sum.y * scale};
      if (col % kHead == 0)
        *reinterpret_cast<float4*>(head + kHead) = {(largest + __log2f(total)) * 0.693147181F};
    }
  }
};

}  // namespace headrace::ops
