#pragma once

#include <cstdint>

#include "ops/gpu_panels.cuh"
#include "ops/matmul/gpu_grouped.cuh"
#include "ops/matmul/gpu_packed.cuh"

namespace headrace::ops {

/// Each execution unit is a warpgroup, and has 64 rows of x against all the weights. While one waits for its
/// wgmma instructions, the other's keep the tensor cores busy. In a split core, one has all of x against one
/// panel.
struct Matmul::Gpu {
  template <class Context>
  __device__ __forceinline__ static void run(Context& context, const Matmul& uop) {
    float sums[2 * kPanelSums] = {};
    if constexpr (Context::kWarps != kComputeWarps) {  // NOLINT(bugprone-branch-clone): it lacks the rest
      multiply_rows(context, uop, sums);
    } else if (is_skipped(context, uop)) {
      context.await_tiles(0, 1 + uop.weight_panels());
      context.release_tiles(1 + uop.weight_panels());
    } else if (is_packed(uop.encoding)) {
      run_packed_steps(context, uop, sums);
      return finish<true>(context, uop, sums);
    } else {
      multiply_rows(context, uop, sums);
    }
    finish<false>(context, uop, sums);
  }

 private:
  /// A thread's, for one panel of weights.
  static constexpr uint32_t kPanelSums = kPanelRows / 2;

  template <bool kByColumns, class Context>
  __device__ __forceinline__ static void finish(Context& context, const Matmul& uop,
                                                float (&sums)[2 * kPanelSums]) {
    if (Context::kWarps == kComputeWarps && uop.biased) add_biases<kByColumns>(context, uop, sums);
    const bool has_two_panels = kByColumns && uop.x_panels() == 2;
    const uint32_t second_col = has_two_panels ? 0 : kPanelRows;
    if (Context::kWarps == kComputeWarps && uop.gated) {
      if (has_two_panels) separate_gates(sums);
      specialise(uop.activation, [&](Activation activation) {
#pragma unroll
        for (uint32_t i = 0; i < kPanelSums; ++i)
          sums[i] = activate(activation, sums[i], sums[kPanelSums + i]);
      });
      if (has_two_panels) return give_gated(context, sums);
    } else if (uop.adds) {
      walk<false, kByColumns>(context, uop.addend, sums, uop.cols, second_col);
    }
    walk<true, kByColumns>(context, uop.out, sums, uop.cols, second_col);
  }

  /// Of each four sums, a thread has two rows of two neighbouring columns. If they are transposed, it has the
  /// same two columns, 8 apart, throughout.
  template <bool kByColumns, class Context>
  __device__ __forceinline__ static void add_biases(Context& context, const Matmul& uop,
                                                    float (&sums)[2 * kPanelSums]) {
    const Biases biases(context, uop.gated, kPanelRows);
    const uint32_t lane = ptx::opaque(context.lane());
#pragma unroll
    for (uint32_t i = 0; i < 2 * kPanelSums; ++i) {
      const uint32_t col = kByColumns ? context.warp() * kWarpRows + lane / 4 + i / 2 % 2 * 8
                                      : i % kPanelSums / 4 * 8 + lane % 4 * 2 + i % 2;
      sums[i] += biases.at(i / kPanelSums, col);
    }
    biases.release();
  }

  template <bool kGives, bool kByColumns, class Context>
  __device__ __forceinline__ static void walk(Context& context, DType type, float (&sums)[2 * kPanelSums],
                                              uint32_t cols, uint32_t second_col) {
    if constexpr (kByColumns) {
      type == DType::kF32 ? walk_columns<kGives, DType::kF32>(context, sums, cols, second_col)
                          : walk_columns<kGives, DType::kBf16>(context, sums, cols, second_col);
    } else {
      type == DType::kF32 ? walk_panels<kGives, DType::kF32>(context, sums, cols)
                          : walk_panels<kGives, DType::kBf16>(context, sums, cols);
    }
  }

  template <class Context>
  __device__ __forceinline__ static void multiply_rows(Context& context, const Matmul& uop,
                                                       float (&sums)[2 * kPanelSums]) {
    if (uop.type == DType::kF32) {
      multiply<DType::kF32>(context, uop, sums);
    } else if (uop.transposed) {
      run_steps<DType::kBf16, 1, true>(context, uop, sums);
    } else {
      multiply<DType::kBf16>(context, uop, sums);
    }
  }

  template <DType kType, class Context>
  __device__ __forceinline__ static void multiply(Context& context, const Matmul& uop,
                                                  float (&sums)[2 * kPanelSums]) {
    if constexpr (Context::kWarps == kComputeWarps) {
      if (uop.weight_panels() == 2) return run_steps<kType, 2>(context, uop, sums);
    }
    run_steps<kType, 1>(context, uop, sums);
  }

  template <DType kType, uint32_t kWeights, bool kTransposed = false, class Context>
  __device__ __forceinline__ static void run_steps(Context& context, const Matmul& uop,
                                                   float (&sums)[2 * kPanelSums]) {
    constexpr uint32_t kTiles = 1 + kWeights, kBands = kComputeWarps / Context::kWarps;
    const uint32_t own_rows = context.warp() / 4 * (kTileBytes / 2);
    uint32_t held = 0;
    auto left = static_cast<int32_t>(uop.k * bytes_of(kType));
    ptx::pin(sums);
#pragma unroll 1
    do {
      context.await_tiles(held, kTiles);
      if (!kTransposed && left < static_cast<int32_t>(kLineBytes)) clear_tails(context, held, kTiles, left);
      const ptx::Lines x = ptx::Lines(context.tile(held).data).after(own_rows);
      ptx::Lines weights[kWeights];
#pragma unroll
      for (uint32_t i = 0; i < kWeights; ++i) weights[i] = ptx::Lines(context.tile(held + 1 + i).data);

      ptx::begin_products();
#pragma unroll
      for (uint32_t done = 0; done < kLineBytes; done += kStepBytes) {
#pragma unroll
        for (uint32_t i = 0; i < kWeights * kBands; ++i) {
          const ptx::Lines own = weights[i % kWeights];
          const uint64_t step = kTransposed ? own.after(done / 2 * kLineBytes).descriptor(kTileBytes / 2)
                                            : own.after(done).descriptor();
          ptx::multiply<kType == DType::kF32, kTransposed>(
              &sums[i * kPanelSums], x.after(i / kWeights * (kTileBytes / 2) + done), step);
        }
      }
      ptx::commit_products();
      ptx::await_products<1>();
      if (!uop.async) ptx::await_products<0>();
      context.release_tiles(uop.hold ? held : kTiles);
      held = uop.hold ? kTiles : 0;
      left -= kLineBytes;
    } while (left > 0);
    ptx::await_products<0>();
    ptx::pin(sums);
    context.release_tiles(held);
  }

  /// Zeroes each line from byte `from` on. Both factors are cleared, since either may hold NaN there.
  template <class Context>
  __device__ __forceinline__ static void clear_tails(Context& context, uint32_t first, uint32_t tiles,
                                                     uint32_t from) {
    constexpr uint32_t kSharers = Context::kThreads / kPanelRows;  // of a line
    const uint32_t row = context.thread() / kSharers;
#pragma unroll 1
    for (uint32_t i = 0; i < tiles; ++i) {
      std::byte* const line = context.tile(first + i).data + row * kLineBytes;
#pragma unroll 1
      for (uint32_t at = from + context.thread() % kSharers * 2; at < kLineBytes; at += 2 * kSharers)
        *reinterpret_cast<uint16_t*>(line + (at ^ row % 8 * kGranuleBytes)) = 0;
      __syncwarp();
    }
    publish_tiles(context);
  }
};

}  // namespace headrace::ops
