#pragma once

#include <cfloat>

#include "isa/address.h"
#include "isa/gpu_handler.cuh"
#include "ops/attention/gpu_products.cuh"
#include "ops/attention/op.h"

namespace headrace::ops {

/// The keys of one mma.
constexpr uint32_t kBlockRows = 16;

/// A warp takes this many keys in a *turn*. Those of fp8 come twice as fast, so two blocks share the latency
/// of waiting for a tile and of the softmax.
template <DType kType>  // NOLINTNEXTLINE(modernize-avoid-c-style-cast): there is none
constexpr uint32_t kTurnKeys = kType == DType::kFp8 ? 2 * kBlockRows : kBlockRows;

/// One warp's running softmax over blocks of 16 keys. Everything is transposed, with keys or dimensions
/// down and the 8 heads across, since that is the narrow side of an mma. A lane holds two heads:
/// 2 * (lane % 4) and the next.
template <uint32_t kHead, DType kType>
class WarpAttention {
 public:
  static constexpr uint32_t kResultFloats = kHead + 4;  // a head's output, largest score and sum of weights

  __device__ __forceinline__ WarpAttention(const Row& q, uint32_t heads, float scale, uint32_t lane)
      : lane_(lane), scale_(scale * 1.44269504F), products_(q, heads, lane) {}

  /// Takes in the keys [first, last) of kBlocks blocks, which must be at least one key. `keys(n)` and
  /// `values(n)` give the rows of key n, and are called only for those, so that whatever the others hold is
  /// never read. The values start at a granule of their rows.
  template <uint32_t kBlocks>
  __device__ __forceinline__ void add(auto keys, auto values, uint32_t granule, int32_t first, int32_t last) {
    const auto row_of = [&](uint32_t block, uint32_t row) {
      return static_cast<uint32_t>(min(max(static_cast<int32_t>(block * kBlockRows + row), first), last - 1));
    };
    float4 dots[kBlocks];
#pragma unroll
    for (uint32_t block = 0; block < kBlocks; ++block)
      dots[block] = products_.dots(keys(row_of(block, lane_ % kBlockRows)), lane_);

    float2 scores[2 * kBlocks];  // of the lane's key in each half of a block
    float2 largest = largest_;
#pragma unroll
    for (uint32_t half = 0; half < 2 * kBlocks; ++half) {
      const float4 own = dots[half / 2];
      const auto key = static_cast<int32_t>(half * kBlockRows / 2 + lane_ / 4);
      scores[half] =
          half % 2 == 0 ? float2{own.x * scale_, own.y * scale_} : float2{own.z * scale_, own.w * scale_};
      if (key < first || key >= last) scores[half] = {-INFINITY, -INFINITY};
      largest = {fmaxf(largest.x, scores[half].x), fmaxf(largest.y, scores[half].y)};
    }
    largest = {lanes_max<4>(largest.x), lanes_max<4>(largest.y)};

    const auto weights_of = [&](float2 score) {
      return float2{ptx::exp2(score.x - largest.x), ptx::exp2(score.y - largest.y)};
    };
    const float2 decay = weights_of(largest_);
    largest_ = largest;
    total_ = {total_.x * decay.x, total_.y * decay.y};
    uint32_t weights[2 * kBlocks];
#pragma unroll
    for (uint32_t half = 0; half < 2 * kBlocks; ++half) {
      const float2 own = weights_of(scores[half]);
      total_ = {total_.x + own.x, total_.y + own.y};
      weights[half] = ptx::transpose(Products::pack(own));
    }
#pragma unroll
    for (float4& out : out_) out = {out.x * decay.x, out.y * decay.y, out.z * decay.x, out.w * decay.y};
#pragma unroll
    for (uint32_t block = 0; block < kBlocks; ++block) {
      Products::add_values(out_, values(row_of(block, Products::value_row(lane_))), granule,
                           weights[2 * block], weights[2 * block + 1], lane_);
    }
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

  uint32_t lane_;
  float scale_;  // to base 2
  Products products_;
  float4 out_[kSteps] = {};
  float2 largest_{-INFINITY, -INFINITY};
  float2 total_{};  // of this lane's keys only
};

/// A *team* of warps takes each KV head. The turns go round its warps, the fresh keys last, and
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

    /// The calling warp's first turn from this one on.
    __device__ uint32_t next_turn(uint32_t turn) const { return turn + ((rank - turn) & (size - 1)); }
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
    if (const auto turn = ceil_div<uint32_t>(last, kTurnKeys<kType>);
        fresh != 0 && team.next_turn(turn) == turn) {
      const auto rows_of = [&](Place place) {
        return [view = own(place, kHead * bytes_of(kType)), query](uint32_t key) {
          return view.row(query + key);
        };
      };
      warp.template add<1>(rows_of(uop.k), rows_of(uop.v), 0, 0, fresh);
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
    constexpr uint32_t kKeys = kTurnKeys<kType>, kKeyBytes = kHead * bytes_of(kType);
    constexpr uint32_t kPageRows = attention_tile(kHead).rows, kPageTurns = kPageRows / kKeys;
    const PageRange pages = pages_of(first, last, kPageRows), turns = pages_of(first, last, kKeys);
    uint32_t released = 0;  // tiles
#pragma unroll 1
    for (uint32_t turn = team.next_turn(turns.first);; turn += team.size) {
      const bool is_there = turn < turns.first + turns.count;
      const uint32_t number = is_there ? ((turn / kPageTurns - pages.first) << team.shift) + team.kv_head
                                       : pages.count << team.shift;
      pass_tiles(context, number - released, is_there);
      if (!is_there) break;
      released = number;

      const Tile tile = context.tile(0);
      const auto keys = [&](uint32_t key) { return tile.row(turn % kPageTurns * kKeys + key, kPageRows); };
      const auto values = [&](uint32_t key) {
        Row row = keys(key);
        row.start += kKeyBytes / kLineBytes * row.line_stride;
        return row;
      };
      const auto start = static_cast<int32_t>(turn * kKeys);
      warp.template add<kKeys / kBlockRows>(keys, values, kKeyBytes % kLineBytes / kGranuleBytes,
                                            first - start, last - start);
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
        const float weight = ptx::exp2(scales[rank].x - largest);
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
