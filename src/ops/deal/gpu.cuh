#pragma once

#include "isa/gpu_handler.cuh"
#include "ops/deal/op.h"
#include "ops/deal/table.h"

namespace headrace::ops {

/// The bits are the same in whatever order the threads set them.
struct Deal::Gpu {
  template <class Context>
  __device__ __forceinline__ static void run(Context& context, const Deal& uop) {
    const DealTable table(uop, context.view(uop.scratch).template as<uint32_t>());
    for_each_cell(context, 1, table.words(),
                  [&](uint32_t /*row*/, uint32_t word) { table.bits()[word] = 0; });
    __syncwarp();
    context.sync();
#pragma unroll 1
    for (uint32_t done = 0; done < uop.tokens; done += kPanelRows) {
      const Tile tile = context.next_tile();
      for_each_cell(context, min(kPanelRows, uop.tokens - done), uop.top, [&](uint32_t row, uint32_t i) {
        const uint32_t expert =
            reinterpret_cast<const uint32_t*>(tile.row(row, kPanelRows).granule(i / 4))[i % 4];
        if (expert < uop.experts) atomicOr(&table.word(done + row, expert), 1U << (done + row) % 32);
      });
      context.release_tile();
    }
    context.sync();

    for_each_cell(context, 1, uop.experts, [&](uint32_t /*row*/, uint32_t expert) {
      table.first_slots()[expert + 1] = table.slots_of(expert);
    });
    __syncwarp();
    context.sync();
    if (context.warp() == 0) add_up(table.first_slots(), uop.experts, context.lane());
    context.sync();

    const View out = context.view(uop.out);
    for_each_cell(context, 1, uop.count, [&](uint32_t /*row*/, uint32_t i) {
      *(table.is_row() ? out.as<uint32_t>() + i : out.as<uint32_t>(i)) = table.entry(uop.first + i);
    });
    __syncwarp();
  }

 private:
  __device__ __forceinline__ static void add_up(uint32_t* counts, uint32_t experts, uint32_t lane) {
    uint32_t before = 0;
#pragma unroll 1
    for (uint32_t start = 0; start <= experts; start += kWarpSize) {
      const uint32_t own = start + lane;
      const uint32_t so_far = before + ptx::running_sum(own != 0 && own <= experts ? counts[own] : 0);
      if (own <= experts) counts[own] = so_far;
      __syncwarp();
      before = ptx::from_lane(kWarpSize - 1, so_far);
    }
  }
};

struct Combine::Gpu {
  template <class Context>
  __device__ __forceinline__ static void run(Context& context, const Combine& uop) {
    const View out = context.view(uop.out), a = context.view(uop.a), weights = context.view(uop.weights);
    for_each_cell(context, uop.rows, ceil_div(uop.cols, 4U), [&](uint32_t row, uint32_t four) {
      float4 sum{};
#pragma unroll 4
      for (uint32_t i = 0; i < uop.top; ++i) {
        const float weight = weights.as<float>(row)[i];
        const float4 any = a.get4(row * uop.top + i, 4 * four), x = weight == 0 ? float4{} : any;
        sum = {sum.x + weight * x.x, sum.y + weight * x.y, sum.z + weight * x.z, sum.w + weight * x.w};
      }
      out.set4(row, 4 * four, sum);
    });
    __syncwarp();
  }
};

}  // namespace headrace::ops
