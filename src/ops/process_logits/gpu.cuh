#pragma once

#include "isa/address.h"
#include "isa/gpu_handler.cuh"
#include "ops/process_logits/op.h"

namespace headrace::ops {

struct ProcessLogits::Gpu {
  template <class Context>
  __device__ __forceinline__ static void run(Context& context, const ProcessLogits& uop) {
    const auto& settings = *context.view(uop.settings).template as<ProcessSettings>();
    copy_with_mask(context, uop, settings.is_masked != 0);
#pragma unroll 1
    for (uint32_t pass = 0; pass < 2; ++pass) {
      context.sync();
      const PageRange tiles =
          tiles_between(context.reg(pass == 0 ? uop.shared_first : uop.own_first),
                        context.reg(pass == 0 ? uop.shared_last : uop.own_last), uop.tiles);
      apply(context, uop, tiles, pass == 0 ? settings.shared : settings.own, settings.repetition_penalty);
    }
  }

 private:
  template <class Context>
  __device__ __forceinline__ static void copy_with_mask(Context& context, const ProcessLogits& uop,
                                                        bool is_masked) {
    const auto* const in = context.view(uop.logits).template as<float4>();
    const auto* const mask = context.view(uop.mask).template as<uint32_t>();
    auto* const out = context.view(uop.out).template as<float4>();
    const uint32_t granules = ceil_div(uop.cols, 4U);
#pragma unroll 2
    for (uint32_t done = 0; done < granules; done += Context::kThreads) {
      const uint32_t at = done + context.thread();
      if (at < granules) {
        const float4 own = in[at];
        const uint32_t bits = is_masked ? mask[at / 8] >> at % 8 * 4 : 0xF;
        out[at] = {masked(own.x, (bits & 1) != 0), masked(own.y, (bits & 2) != 0),
                   masked(own.z, (bits & 4) != 0), masked(own.w, (bits & 8) != 0)};
      }
      __syncwarp();
    }
  }

  /// A list's tokens differ, so no two threads change one logit.
  template <class Context>
  __device__ __forceinline__ static void apply(Context& context, const ProcessLogits& uop, PageRange tiles,
                                               EditList list, float repetition_penalty) {
    auto* const out = context.view(uop.out).template as<float>();
#pragma unroll 1
    for (uint32_t done = 0; done < tiles.count; ++done) {
      const Tile tile = context.next_tile();
#pragma unroll 1
      for (uint32_t start = 0; start < kEditsPerTile; start += Context::kThreads) {
        const uint32_t i = start + context.thread();
        const Edit edit = reinterpret_cast<const Edit*>(tile.granule(i / 2))[i % 2];
        const uint32_t col = edit.token() - uop.col;
        if (list.has((tiles.first + done) * kEditsPerTile + i) && col < uop.cols)
          out[col] = edit.applied_to(out[col], repetition_penalty);
        __syncwarp();
      }
      context.release_tile();
    }
  }
};

}  // namespace headrace::ops
