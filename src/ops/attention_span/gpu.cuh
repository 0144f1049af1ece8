#pragma once

#include "ops/attention/gpu.cuh"
#include "ops/attention_span/op.h"

namespace headrace::ops {

/// As `attention` of several KV heads, whose teams all read one tile of each page.
struct AttentionSpan::Gpu : private Attention::Gpu {
  template <class Context>
  __device__ __forceinline__ static void run(Context& context, const AttentionSpan& uop) {
    uop.head == 64 ? run_with<64>(context, uop) : run_with<kSliceCols>(context, uop);
  }

 private:
  template <uint32_t kHead, class Context>
  __device__ __forceinline__ static void run_with(Context& context, const AttentionSpan& uop) {
    const Attention as_heads{.out = uop.out,
                             .cols = uop.queries() * kHead,
                             .head = kHead,
                             .kv_heads = static_cast<uint8_t>(uop.teams()),
                             .variant = Attention::kPart};
    const Team team(context, as_heads);
    auto* const results = context.view(uop.scratch).template as<float>();
    uop.k.dtype() == DType::kFp8 ? attend_in_team<kHead, DType::kFp8>(context, uop, team, results)
                                 : attend_in_team<kHead, DType::kBf16>(context, uop, team, results);
    merge<kHead>(context, as_heads, results, team.size);
  }

  /// How many of the `count` rows come before the first that is not finite. Two lanes take each row.
  template <uint32_t kHead, DType kType>
  __device__ __forceinline__ static uint32_t finite_rows(const View& values, uint32_t count, uint32_t lane) {
    // In an element that is not finite these bits are all set, so adding their lowest carries into its sign.
    constexpr uint32_t kBits = kType == DType::kFp8 ? 0x7F7F7F7F : 0x7F807F80,
                       kLowest = kBits & ~(kBits << 1), kSigns = kBits << 1 & ~kBits;
    const auto carry = [](uint32_t word) { return (word & kBits) + kLowest; };
    const uint4* const own = values.as<uint4>(min(lane / 2, count - 1)) + lane % 2;
    uint32_t carries = 0;
#pragma unroll 2
    for (uint32_t granule = 0; granule < kHead * bytes_of(kType) / kGranuleBytes; granule += 2) {
      const uint4 words = own[granule];
      carries |= carry(words.x) | carry(words.y) | carry(words.z) | carry(words.w);
    }
    return min(ptx::lanes_before_first((carries & kSigns) != 0) / 2, count);
  }

  template <uint32_t kHead, DType kType, class Context>
  __device__ __forceinline__ static void attend_in_team(Context& context, const AttentionSpan& uop, Team team,
                                                        float* results) {
    using Warp = WarpAttention<kHead, kType>;
    const uint32_t start = team.number * uop.team_queries(), lane = context.lane();
    const uint32_t count = min(uop.team_queries(), uop.queries() - start);
    const auto query_at = [&](uint32_t own) { return start + min(own, count - 1); };

    // Each lane points at the query that it loads.
    const uint32_t loaded = query_at(BlockProducts<kHead, kType>::query_of(lane));
    Row q = context.view(uop.q).row(loaded / uop.group);
    q.start += loaded % uop.group * kHead * 2;
    Warp warp(q, 1, kHead, {uop.scale, uop.soft_cap}, lane);
    if (uop.sinks != 0) {
      context.await_tiles(0, 1);
      if (team.rank == 0)
        warp.add_sinks(context.tile(0), [&](uint32_t own) { return uop.sink_of(query_at(own)); });
      context.release_tiles(1);
    }

    const int32_t first = max(context.reg(uop.first), 0), last = max(context.reg(uop.last), 0);
    team.shift = team.number = 0;
    add_pages(context, team, warp, first, last);

    if (const auto turn = ceil_div<uint32_t>(last, kTurnKeys<kType>);
        uop.fresh != 0 && team.next_turn(turn) == turn) {
      const auto rows_of = [&](Place place) {
        return [view = context.view(place)](uint32_t key) { return view.row(key); };
      };
      const uint32_t seen_x = uop.fresh_seen_by(query_at(2 * (lane % 4))),
                     seen_y = uop.fresh_seen_by(query_at(2 * (lane % 4) + 1));
      // Even a weight of zero would let a NaN through. So no value is read from the first such row on, and
      // only the queries that see that row get a NaN.
      const uint32_t finite = finite_rows<kHead, kType>(context.view(uop.v), uop.fresh, lane),
                     read = max(finite, 1U);
      const auto masked = [&](uint32_t key, uint32_t seen, float score) {
        const float own = key < finite ? score : NAN;
        return key >= seen ? -INFINITY : own;
      };
      float4 dots[]{warp.dots_of(rows_of(uop.k), 0, 0, read)};
      warp.absorb(dots, rows_of(uop.v), 0, 0, read, [&](uint32_t key, float2 scores) {
        return float2{masked(key, seen_x, scores.x), masked(key, seen_y, scores.y)};
      });
    }
    warp.write(results + (team.rank * uop.queries() + start) * Warp::kResultFloats, count);
  }
};

}  // namespace headrace::ops
