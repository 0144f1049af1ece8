#pragma once

#include <cfloat>

#include "isa/address.h"
#include "isa/gpu_handler.cuh"
#include "ops/attention/gpu_products.cuh"
#include "ops/attention/op.h"

namespace headrace::ops {

/// A warp takes this many keys at a time.
constexpr uint32_t kWarpKeys = 16;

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

/// A *team* of warps takes each KV head. Blocks of 16 positions go round its warps, the fresh keys last, and
/// their results are then merged.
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
  struct Team {
    uint32_t shift;          // the logarithm of the number of KV heads
    uint32_t kv_head, rank;  // of the calling warp
    uint32_t size;

    template <class Context>
    __device__ Team(const Context& context, const Attention& uop)
        : shift(uop.kv_heads / 2),
          kv_head(context.warp() & ((1 << shift) - 1)),
          rank(context.warp() >> shift),
          size(Context::kWarps >> shift) {
      static_assert(kAttentionMaxKvHeads == 4 && Context::kWarps >= kAttentionMaxKvHeads);
    }

    /// The calling warp's first block from this one on.
    __device__ uint32_t next_block(uint32_t block) const { return block + ((rank - block) & (size - 1)); }
  };

  template <uint32_t kHead, class Context>
  __device__ __forceinline__ static void attend(Context& context, const Attention& uop, bool is_part) {
    auto* const results = context.view(uop.scratch).template as<float>();
    const Team team(context, uop);
    if (uop.k.dtype() == DType::kFp8) [[unlikely]] {
      attend_in_warp<kHead, DType::kFp8>(context, uop, team, results);
    } else {
      attend_in_warp<kHead, DType::kBf16>(context, uop, team, results);
    }
    context.sync();
    merge<kHead>(context, results, uop.cols / kHead, team.size, context.view(uop.out), is_part);
  }

  template <uint32_t kHead, DType kType, class Context>
  __device__ __forceinline__ static void attend_in_warp(Context& context, const Attention& uop,
                                                        const Team& team, float* results) {
    using Warp = WarpAttention<kHead, kType>;
    const uint32_t heads = uop.cols / kHead >> team.shift;
    const int32_t first = max(context.reg(uop.first), 0), last = max(context.reg(uop.last), 0);
    const uint32_t query = min(static_cast<uint32_t>(context.reg(uop.row)), uop.rows - 1);
    const int32_t fresh = uop.fresh;
    const auto own = [&](Place place, uint32_t head_bytes) {
      View view = context.view(place);
      view.data += team.kv_head * head_bytes;
      return view;
    };

    Warp warp(own(uop.q, heads * kHead * 2).row(query), heads, uop.scale, context.lane());
    add_pages(context, team, warp, first, last);
    if (const auto block = ceil_div<uint32_t>(last, kWarpKeys);
        fresh != 0 && team.next_block(block) == block) {
      constexpr uint32_t kKeyBytes = kHead * bytes_of(kType);
      warp.add(own(uop.k, kKeyBytes).row(query + warp.key_row(0, fresh)),
               own(uop.v, kKeyBytes).row(query + warp.value_row(0, fresh)), 0, 0, fresh);
    }
    warp.write(results + context.warp() * heads * Warp::kResultFloats, heads);
  }

  /// Releases the next `unwanted` tiles, and waits for the one after them if it `is_needed`. Each is released
  /// as soon as it has landed, so that a warp holds no slot while it waits.
  template <class Context>
  __device__ __forceinline__ static void pass_tiles(Context& context, uint32_t unwanted, bool is_needed) {
#pragma unroll 1
    for (uint32_t left = unwanted + (is_needed ? 1 : 0); left != 0;) {
      const uint32_t landed = min(ptx::lanes_before_first(!context.have_landed(0, left)), left);
      const uint32_t passed = min(landed, unwanted);
      context.release_tiles(passed);
      if (landed == left) break;
      unwanted -= passed;
      left -= passed;
      context.await_tiles(0, 1);
    }
  }

  template <uint32_t kHead, DType kType, class Context>
  __device__ __forceinline__ static void add_pages(Context& context, const Team& team,
                                                   WarpAttention<kHead, kType>& warp, int32_t first,
                                                   int32_t last) {
    constexpr uint32_t kPageRows = attention_tile(kHead).rows, kPageBlocks = kPageRows / kWarpKeys;
    constexpr uint32_t kKeyBytes = kHead * bytes_of(kType);
    const PageRange pages = pages_of(first, last, kPageRows), blocks = pages_of(first, last, kWarpKeys);
    uint32_t released = 0;  // tiles
#pragma unroll 1
    for (uint32_t block = team.next_block(blocks.first);; block += team.size) {
      const bool is_there = block < blocks.first + blocks.count;
      const uint32_t number = is_there ? ((block / kPageBlocks - pages.first) << team.shift) + team.kv_head
                                       : pages.count << team.shift;
      pass_tiles(context, number - released, is_there);
      if (!is_there) break;
      released = number;

      const Tile tile = context.tile(0);
      const uint32_t row = block % kPageBlocks * kWarpKeys;
      const auto start = static_cast<int32_t>(block * kWarpKeys);
      const int32_t from = first - start, to = last - start;
      Row values = tile.row(row + warp.value_row(from, to), kPageRows);
      values.start += kKeyBytes / kLineBytes * values.line_stride;
      warp.add(tile.row(row + warp.key_row(from, to), kPageRows), values,
               kKeyBytes % kLineBytes / kGranuleBytes, from, to);
    }
  }

  /// `results` is [team_size][heads][kResultFloats].
  template <uint32_t kHead, class Context>
  __device__ __forceinline__ static void merge(Context& context, const float* results, uint32_t heads,
                                               uint32_t team_size, const View& out, bool is_part) {
    constexpr uint32_t kResultFloats = WarpAttention<kHead, DType::kBf16>::kResultFloats;
#pragma unroll 1
    for (uint32_t col = 4 * context.thread(); col < heads * kHead; col += 4 * Context::kThreads) {
      float2 scales[Context::kWarps];  // the largest score and the sum of weights
      float4 parts[Context::kWarps];
      float largest = -FLT_MAX;  // finite, so that a part with no keys has weights of zero
#pragma unroll
      for (uint32_t rank = 0; rank < Context::kWarps; ++rank) {
        const float* result = results + (rank * heads + col / kHead) * kResultFloats;
        scales[rank] =
            rank < team_size ? *reinterpret_cast<const float2*>(result + kHead) : float2{-INFINITY, 0};
        parts[rank] = rank < team_size ? *reinterpret_cast<const float4*>(result + col % kHead) : float4{};
        largest = fmaxf(largest, scales[rank].x);
      }
      float total = 0;
      float4 sum{};
#pragma unroll
      for (uint32_t rank = 0; rank < Context::kWarps; ++rank) {
        const float weight = exp2f(scales[rank].x - largest);
        const float4 part = parts[rank];
        total += weight * scales[rank].y;
        sum = {sum.x + weight * part.x, sum.y + weight * part.y, sum.z + weight * part.z,
               sum.w + weight * part.w};
      }
      const float scale = total == 0 ? 0 : __fdividef(1, total);
      sum = {sum.x * scale, sum.y * scale, sum.z * scale, sum.w * scale};
      if (!is_part) {
        out.as<uint2>()[col / 4] = {ptx::pack(sum.x, sum.y), ptx::pack(sum.z, sum.w)};
        continue;
      }
      float* const head = out.as<float>() + col / kHead * part_cols(kHead);
      *reinterpret_cast<float4*>(head + col % kHead) = sum;
      if (col % kHead == 0)
        *reinterpret_cast<float4*>(head + kHead) = {(largest + __log2f(total)) * 0.693147181F};
    }
  }
};

}  // namespace headrace::ops
