#pragma once

#include <cfloat>

#include "isa/address.h"
#include "isa/gpu_handler.cuh"
#include "ops/attention/gpu_warp.cuh"
#include "ops/attention/op.h"

namespace headrace::ops {

/// A *team* of warps takes each KV head, or each slice of a wide one. The turns go round its warps, the fresh
/// keys last, and their results are then merged.
struct Attention::Gpu {
  static constexpr bool kAwaitsOperands = true;

  template <class Context>
  __device__ __forceinline__ static void run(Context& context, const Attention& uop) {
    const bool is_plain =
        (uop.sinks == 0) & (uop.soft_cap == 0) & (uop.head <= kSliceCols) & (uop.k.dtype() == DType::kBf16);
    if (is_plain) [[likely]] {
      uop.head == 64 ? attend_plain<64>(context, uop) : attend_plain<kSliceCols>(context, uop);
    } else {
      context.await_operands();
      uop.head == 64 ? attend<64>(context, uop) : attend<kSliceCols>(context, uop);
    }
  }

 protected:
  struct Team {
    uint32_t shift;         // the logarithm of the number of teams
    uint32_t number, rank;  // of the calling warp
    uint32_t size;

    template <class Context>
    __device__ Team(const Context& context, const Attention& uop)
        : shift(uop.kv_heads / 2 + uop.head / (2 * kSliceCols)),
          number(context.warp() & ((1 << shift) - 1)),
          rank(context.warp() >> shift),
          size(Context::kWarps >> shift) {
      static_assert(kAttentionMaxKvHeads == 4 && Context::kWarps >= kAttentionMaxKvHeads);
    }

    /// The calling warp's first turn from this one on.
    __device__ uint32_t next_turn(uint32_t turn) const { return turn + ((rank - turn) & (size - 1)); }
  };

  /// A small model's step grows with the length of its code. So the usual case has a copy without any option.
  template <uint32_t kHead, class Context>
  __device__ __forceinline__ static void attend_plain(Context& context, Attention uop) {
    uop.head = kHead;
    uop.sinks = 0;
    uop.soft_cap = 0;
    auto* const results = context.view(uop.scratch).template as<float>();
    const Team team(context, uop);
    attend_in_warp<kHead, DType::kBf16>(context, uop, team, results);
    merge<kHead>(context, uop, results, team.size);
  }

  template <uint32_t kHead, class Context>
  __device__ __forceinline__ static void attend(Context& context, const Attention& uop) {
    auto* const results = context.view(uop.scratch).template as<float>();
    const Team team(context, uop);
    constexpr bool kMayBeWide = kHead == kSliceCols && Context::kWarps == kComputeWarps;
    const bool is_fp8 = uop.k.dtype() == DType::kFp8;
    if (kMayBeWide && uop.head > kHead) {
      is_fp8 ? attend_in_slice<DType::kFp8>(context, uop, team, results)
             : attend_in_slice<DType::kBf16>(context, uop, team, results);
    } else if (is_fp8) {
      attend_in_warp<kHead, DType::kFp8>(context, uop, team, results);
    } else {
      attend_in_warp<kHead, DType::kBf16>(context, uop, team, results);
    }
    merge<kHead>(context, uop, results, team.size);
  }

  template <uint32_t kHead, DType kType, class Context>
  __device__ __forceinline__ static void attend_in_warp(Context& context, const Attention& uop,
                                                        const Team& team, float* results) {
    using Warp = WarpAttention<kHead, kType>;
    const uint32_t heads = uop.cols / kHead >> team.shift;
    const int32_t first = max(context.reg(uop.first), 0), last = max(context.reg(uop.last), 0);
    const uint32_t query = min(static_cast<uint32_t>(context.reg(uop.row)), uop.rows - 1U);
    const int32_t fresh = uop.fresh;
    const auto own = [&](Place place, uint32_t head_bytes) {
      View view = context.view(place);
      view.data += team.number * head_bytes;
      return view;
    };

    Row q = own(uop.q, heads * kHead * 2).row(query);
    q.start = ptx::kept_shared(q.start);
    float* const own_results = ptx::kept_shared(results + context.warp() * heads * Warp::kResultFloats);
    context.await_operands();
    Warp warp(q, heads, kHead, {uop.scale, uop.soft_cap}, context.lane());
    add_sinks(context, uop, team, warp, ((1 << team.shift) - team.number) * heads, heads);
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
    warp.write(own_results, heads);
  }

  /// The first warp of a team takes the sinks of its `heads`, which start `back` before the µop's end.
  template <class Context>
  __device__ __forceinline__ static void add_sinks(Context& context, const Attention& uop, const Team& team,
                                                   auto& warp, uint32_t back, uint32_t heads) {
    if (uop.sinks == 0) return;
    context.await_tiles(0, 1);
    if (team.rank == 0)
      warp.add_sinks(context.tile(0), [&](uint32_t head) { return uop.sinks - back + min(head, heads - 1); });
    context.release_tiles(1);
  }

  /// A wide head's scores need all of its slices. So the teams go in step, by *rounds* of a block of keys for
  /// each of their warps. The warps that have one block add up their products, and each takes its own slice
  /// of the values.
  template <DType kType, class Context>
  __device__ __forceinline__ static void attend_in_slice(Context& context, const Attention& uop,
                                                         const Team& team, float* results) {
    using Warp = WarpAttention<kSliceCols, kType>;
    constexpr uint32_t kPageRows = attention_tile(kSliceCols).rows, kPageBlocks = kPageRows / kBlockRows;
    constexpr uint32_t kSliceBytes = kSliceCols * bytes_of(kType);
    const uint32_t slices = 1 << team.shift, heads = uop.cols / kSliceCols >> team.shift;
    const int32_t first = max(context.reg(uop.first), 0), last = max(context.reg(uop.last), 0);
    const uint32_t query = min(static_cast<uint32_t>(context.reg(uop.row)), uop.rows - 1U);
    Row q = context.view(uop.q).row(query);
    q.start += team.number * kSliceCols * 2;
    Warp warp(q, heads, uop.head, {uop.scale, uop.soft_cap}, context.lane());
    add_sinks(context, uop, team, warp, heads, heads);

    const PageRange pages = pages_of(first, last, kPageRows);
    const uint32_t fresh_block = pages.count == 0 ? 0 : ceil_div<uint32_t>(last, kBlockRows);
    uint32_t tiles_left = pages.count << team.shift, side = 0;
#pragma unroll 1
    for (uint32_t round = pages.first * kPageBlocks; round < fresh_block + min(uop.fresh, 1);
         round += team.size) {
      const uint32_t block = round + team.rank, tiles = min(tiles_left, kRoundTiles);
      const bool is_cached = block < fresh_block;
      const auto start = static_cast<int32_t>(block * kBlockRows);
      const int32_t from = is_cached ? first - start : 0, to = is_cached ? last - start : uop.fresh;
      const bool has_keys = block <= fresh_block && max(from, 0) < min(to, static_cast<int32_t>(kBlockRows));
      // The slices of a page's keys and then of its values lie two to a tile.
      const auto rows_of = [&](Place fresh, uint32_t slice) {
        return [&, fresh, slice](uint32_t key) {
          Row row = is_cached ? context.tile((team.rank / kPageBlocks << team.shift) + slice / 2)
                                    .row(team.rank % kPageBlocks * kBlockRows + key, kPageRows)
                              : context.view(fresh).row(query + key);
          row.start += (is_cached ? slice % 2 : team.number) * (kSliceBytes / kLineBytes) * row.line_stride;
          return row;
        };
      };
      if (tiles != 0) context.await_tiles(0, tiles);
      const float4 own = has_keys ? warp.dots_of(rows_of(uop.k, team.number), 0, from, to) : float4{};
      float4 dots[]{across_slices(context, team, own, reinterpret_cast<float4*>(results) + side)};
      if (has_keys) warp.absorb(dots, rows_of(uop.v, slices + team.number), 0, from, to);
      context.release_tiles(tiles);
      tiles_left -= tiles;
      side ^= Context::kThreads;
    }
    context.sync();
    warp.write(results + (team.rank * heads * slices + team.number) * Warp::kResultFloats, heads, slices);
  }

  /// The sum over the warps of one rank, in one order for them all. A round must use other `room` than the
  /// last.
  template <class Context>
  __device__ __forceinline__ static float4 across_slices(Context& context, const Team& team, float4 own,
                                                         float4* room) {
    room[context.thread()] = own;
    context.sync();
    const float4* const terms = room + (team.rank << team.shift) * kWarpSize + context.lane();
    float4 sum{};
#pragma unroll
    for (uint32_t slice = 0; slice < kMaxHeadDim / kSliceCols; ++slice) {
      const float4 term = slice >> team.shift == 0 ? terms[slice * kWarpSize] : float4{};
      sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
    }
    return sum;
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
    // A short context has most likely landed by now, and is quicker to take all at once.
    constexpr uint32_t kFewTiles = !Context::kManyRows && Context::kWarps == kComputeWarps ? 8 : 0;
    const uint32_t tiles = pages.count << team.shift;
    const bool holds_all = tiles - 1 < min(kFewTiles, context.slots());
    if (holds_all) context.await_tiles(0, tiles);
    uint32_t released = 0;
#pragma unroll 1
    for (uint32_t turn = team.next_turn(turns.first);; turn += team.size) {
      const bool is_there = turn < turns.first + turns.count;
      const uint32_t number =
          is_there ? ((turn / kPageTurns - pages.first) << team.shift) + team.number : tiles;
      if (!holds_all) {
        pass_tiles(context, number - released, is_there);
        released = number;
      }
      if (!is_there) break;

      const Tile tile = context.tile(number - released);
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
    if (holds_all) context.release_tiles(tiles);
  }

  /// `results` is [team_size][heads][kResultFloats], where each slice of a wide head counts as one.
  template <uint32_t kHead, class Context>
  __device__ __forceinline__ static void merge(Context& context, const Attention& uop, const float* results,
                                               uint32_t team_size) {
    constexpr uint32_t kResultFloats = WarpAttention<kHead, DType::kBf16>::kResultFloats;
    const uint32_t heads = uop.cols / kHead;
    const View out = context.view(uop.out);
    context.sync();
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
      if (uop.variant != kPart) {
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
