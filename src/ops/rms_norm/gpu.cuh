#pragma once

#include "isa/gpu_handler.cuh"
#include "ops/gpu_epilogue.cuh"
#include "ops/rms_norm/op.h"

namespace headrace::ops {

/// A lane's four elements of a row, for operands of any type. Of those, the last may lie past the row's end.
struct AnyChunk {
  static constexpr uint32_t kCols = 4;
  float4 at;

  __device__ AnyChunk(const View& view, uint32_t row, uint32_t col) : at(view.get4(row, col)) {}

  /// Of the first `count`, which is at least one.
  __device__ float sum_of_squares(uint32_t count) const {
    return at.x * at.x + (count > 1 ? at.y * at.y : 0) + (count > 2 ? at.z * at.z : 0) +
           (count > 3 ? at.w * at.w : 0);
  }

  /// Writes `map` of the chunks' elements.
  __device__ static void write(const View& out, uint32_t row, uint32_t col, auto map, auto... in) {
    out.set4(row, col, {map(in.at.x...), map(in.at.y...), map(in.at.z...), map(in.at.w...)});
  }
};

/// Likewise where all operands are bf16 in whole granules, which takes a third of the instructions.
struct Bf16Chunk {
  static constexpr uint32_t kCols = 8;
  uint4 at;

  __device__ Bf16Chunk(const View& view, uint32_t row, uint32_t col) : at(view.as<uint4>(row)[col / kCols]) {}

  __device__ float sum_of_squares(uint32_t /*count*/) const {
    const auto of = [](uint32_t pair) {
      const float2 v = ptx::unpack(pair);
      return v.x * v.x + v.y * v.y;
    };
    return (of(at.x) + of(at.y)) + (of(at.z) + of(at.w));
  }

  __device__ static void write(const View& out, uint32_t row, uint32_t col, auto map, auto... in) {
    const auto of = [&](auto... pairs) {
      return ptx::pack(map(ptx::unpack(pairs).x...), map(ptx::unpack(pairs).y...));
    };
    out.as<uint4>(row)[col / kCols] = {of(in.at.x...), of(in.at.y...), of(in.at.z...), of(in.at.w...)};
  }
};

/// A team of warps takes each group of each row.
struct RmsNorm::Gpu {
  static constexpr bool kAwaitsOperands = true;

  template <class Context>
  __device__ __forceinline__ static void run(Context& context, const RmsNorm& uop) {
    if (context.fused() != 0) return by_pairs(context, uop.cols);
    context.await_operands();
    const auto is_bf16 = [](Place place) { return place.dtype() == DType::kBf16; };
    if (is_bf16(uop.out) && is_bf16(uop.x) && is_bf16(uop.weight) && (!uop.adds || is_bf16(uop.addend)) &&
        uop.group % Bf16Chunk::kCols == 0) {
      if (Context::kTier == Tier::kWide && !uop.adds && Bf16Chunk::kCols * kWarpSize % uop.group == 0)
        return by_lanes(context, uop);
      normalise<Bf16Chunk>(context, uop);
    } else {
      normalise<AnyChunk>(context, uop);
    }
  }

 private:
  /// For a few heads, and those of any norm that is fused with this one. A thread takes a pair. Each warp
  /// sums the squares of its own head, so no sum passes between warps.
  template <class Context>
  __device__ __forceinline__ static void by_pairs(Context& context, uint32_t first_cols) {
    constexpr uint32_t kPairCols = 2 * kWarpSize, kChunkCols = AnyChunk::kCols * kWarpSize;
    const Uop last = context.uop(context.fused() - 1);
    const uint32_t cols = last.as<RmsNorm>().cols + (context.fused() == 1 ? 0 : first_cols);
#pragma unroll 1
    for (uint32_t done = 0; done < cols; done += Context::kWarps * kPairCols) {
      const uint32_t place = done + context.warp() * kPairCols, own = min(place, cols - kPairCols);
      const uint32_t ahead = own < first_cols ? 0 : 2;
      const Uop words[]{context.uop(ahead), context.uop(ahead + 1)};
      const auto& uop = words[0].template as<RmsNorm>();
      const uint32_t col = own - (ahead == 0 ? 0 : first_cols) + 2 * context.lane(), start = col & -uop.group;
      const View x = context.view(uop.x);
      const PairAt pair(x, 0, col), weights(context.view(uop.weight), 0, col - start);
      const uint32_t chunk = AnyChunk::kCols * context.lane();
      const auto* const fours = ptx::kept_shared(x.as<float4>() + (start + chunk) / AnyChunk::kCols);
      ResultPair result(context, words[1].template as<Epilogue>(), 0, col);
      const float inverse = ptx::reciprocal(static_cast<float>(uop.group)), offset = uop.plus_one ? 1 : 0;
      context.await_operands();

      float squares = 0;
#pragma unroll
      for (uint32_t i = 0; i < 2; ++i) {
        const float4 four = i * kChunkCols + chunk < uop.group ? fours[i * kWarpSize] : float4{};
        squares += (four.x * four.x + four.y * four.y) + (four.z * four.z + four.w * four.w);
      }
      const float2 values = pair.get(), weight = weights.get();
      result.prepare();
      const float scale = ptx::inverse_sqrt(fmaf(lanes_sum(squares), inverse, uop.eps));
      context.sync();  // it may work in place
      if (place < cols) {
        result.write(
            {__fmul_rn(values.x * scale, weight.x + offset), __fmul_rn(values.y * scale, weight.y + offset)});
      }
    }
  }

  template <class Chunk, class Context>
  __device__ __forceinline__ static void normalise(Context& context, const RmsNorm& uop) {
    const View out = context.view(uop.out), x = context.view(uop.x), weight = context.view(uop.weight);
    auto* const warp_squares = context.view(uop.scratch).template as<float>();
    const uint32_t width = uop.group, groups = width == uop.cols ? 1 : uop.cols / width,
                   items = uop.rows * groups;
    const Teams teams(Context::kWarps, items);
    const uint32_t first = Chunk::kCols * (teams.rank_of(context.warp()) * kWarpSize + context.lane());
    const uint32_t stride = Chunk::kCols * teams.size() * kWarpSize;

#pragma unroll 1
    for (uint32_t done = 0; done < items; done += teams.count()) {
      const uint32_t item = done + teams.team_of(context.warp());
      const uint32_t row = groups == 1 ? item : item / groups, start = (item - row * groups) * width;
      const uint32_t end = item < items ? width : 0;

      float squares = 0;
#pragma unroll 1
      for (uint32_t col = first; col < end; col += stride)
        squares += Chunk(x, row, start + col).sum_of_squares(end - col);
      squares = lanes_sum(squares);
      if (teams.size() > 1) {  // then there is only this one round
        if (context.lane() == 0) warp_squares[context.warp()] = squares;
        context.sync();
        squares = 0;
#pragma unroll
        for (uint32_t warp = 0; warp < Context::kWarps; ++warp) {
          squares += teams.team_of(warp) == teams.team_of(context.warp()) ? warp_squares[warp] : 0;
        }
      }

      const float scale = rsqrtf(__fdividef(squares, static_cast<float>(width)) + uop.eps);
      const float offset = uop.plus_one ? 1 : 0;
      const auto normed = [=](float value, float w) { return value * scale * (w + offset); };
      if (!uop.adds) [[likely]] {
#pragma unroll 1
        for (uint32_t col = first; col < end; col += stride)
          Chunk::write(out, row, start + col, normed, Chunk(x, row, start + col), Chunk(weight, 0, col));
        continue;
      }
      const View addend = context.view(uop.addend);
      const float scalar = uop.scales ? context.view(uop.scalar).get(0, 0) : 1;
      const auto summed = [=](float value, float w, float own) { return (normed(value, w) + own) * scalar; };
#pragma unroll 1
      for (uint32_t col = first; col < end; col += stride) {
        Chunk::write(out, row, start + col, summed, Chunk(x, row, start + col), Chunk(weight, 0, col),
                     Chunk(addend, row, start + col));
      }
    }
  }

  /// For the many heads of a prompt. Neighbouring lanes take each, and read it once.
  template <class Context>
  __device__ __forceinline__ static void by_lanes(Context& context, const RmsNorm& uop) {
    constexpr uint32_t kCols = Bf16Chunk::kCols, kStride = kCols * Context::kThreads;
    const View out = context.view(uop.out), x = context.view(uop.x);
    const uint32_t first = kCols * context.thread(), down = kStride / uop.cols, across = kStride % uop.cols;
    const Bf16Chunk weight(context.view(uop.weight), 0, first & (uop.group - 1));
    const float offset = uop.plus_one ? 1 : 0;
    uint32_t row = first / uop.cols, col = first % uop.cols;
#pragma unroll 1
    while (!ptx::all(row >= uop.rows)) {
      const Bf16Chunk own(x, row < uop.rows ? row : 0, col);
      float squares = own.sum_of_squares(kCols);
#pragma unroll
      for (uint32_t distance = 1; distance < kWarpSize; distance *= 2) {
        const float other = ptx::from_lane(context.lane() ^ distance, squares);
        squares += distance * kCols < uop.group ? other : 0;
      }
      const float scale = rsqrtf(__fdividef(squares, static_cast<float>(uop.group)) + uop.eps);
      const auto normed = [=](float value, float w) { return value * scale * (w + offset); };
      if (row < uop.rows) Bf16Chunk::write(out, row, col, normed, own, weight);
      __syncwarp();
      const bool wraps = col + across >= uop.cols;
      row += down + (wraps ? 1 : 0);
      col += across - (wraps ? uop.cols : 0);
    }
  }
};

}  // namespace headrace::ops
