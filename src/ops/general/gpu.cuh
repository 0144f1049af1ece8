// The GPU's runs, for handlers.h.
#pragma once

#include "isa/gpu_handler.cuh"
#include "ops/general/op.h"
#include "ops/general/team.h"

namespace headrace::general {
namespace on_gpu {

/// Eight elements are a granule of bf16, and give a warp enough independent work to hide its latencies. The
/// decode kernel takes one, since there the code must be short and a piece is small.
template <uint32_t kCount>
struct Floats {
  static_assert(kCount == 1 || kCount == kAlignedCols);
  static constexpr uint32_t kSize = kCount;

  float at[kCount];

  HEADRACE_HANDLER explicit Floats(float all) {
#pragma unroll
    for (float& element : at) element = all;
  }
};

/// The run whose element i is `of(i)`.
template <class Run, class Of>
HEADRACE_HANDLER Run run_from(Of of) {
  Run run(0);
#pragma unroll
  for (uint32_t i = 0; i < Run::kSize; ++i) run.at[i] = of(i);
  return run;
}

/// Defines a function of runs by its value at element `i`.
#define HEADRACE_BY_ELEMENT(declaration, element)                       \
  template <uint32_t kCount, class Run = Floats<kCount>>                \
  HEADRACE_HANDLER Run declaration {                                    \
    return run_from<Run>([&](uint32_t i) -> float { return element; }); \
  }

// clang-format off
HEADRACE_BY_ELEMENT(operator+(Floats<kCount> a, Run b), a.at[i] + b.at[i])
HEADRACE_BY_ELEMENT(operator-(Floats<kCount> a, Run b), a.at[i] - b.at[i])
HEADRACE_BY_ELEMENT(operator*(Floats<kCount> a, Run b), a.at[i] * b.at[i])
HEADRACE_BY_ELEMENT(fma(Floats<kCount> a, Run b, Run c), fmaf(a.at[i], b.at[i], c.at[i]))
HEADRACE_BY_ELEMENT(quotient(Floats<kCount> a, Run b), general::quotient(a.at[i], b.at[i]))
HEADRACE_BY_ELEMENT(maximum(Floats<kCount> a, Run b), ptx::maximum(a.at[i], b.at[i]))
HEADRACE_BY_ELEMENT(minimum(Floats<kCount> a, Run b), ptx::minimum(a.at[i], b.at[i]))
HEADRACE_BY_ELEMENT(root(Floats<kCount> x), general::root(x.at[i]))
HEADRACE_BY_ELEMENT(abs(Floats<kCount> x), fabsf(x.at[i]))
HEADRACE_BY_ELEMENT(exp(Floats<kCount> x), expf(x.at[i]))
HEADRACE_BY_ELEMENT(log(Floats<kCount> x), logf(x.at[i]))
HEADRACE_BY_ELEMENT(tanh(Floats<kCount> x), tanhf(x.at[i]))
HEADRACE_BY_ELEMENT(quick_exp2(Floats<kCount> x), ptx::exp2(x.at[i]))
HEADRACE_BY_ELEMENT(quick_inverse(Floats<kCount> x), ptx::reciprocal(x.at[i]))
HEADRACE_BY_ELEMENT(rough_quotient(Floats<kCount> a, Run b), ptx::divide(a.at[i], b.at[i]))
HEADRACE_BY_ELEMENT(rough_root(Floats<kCount> x), ptx::sqrt(x.at[i]))
HEADRACE_BY_ELEMENT(rough_log(Floats<kCount> x), __logf(x.at[i]))
HEADRACE_BY_ELEMENT(keep(Floats<kCount> x, uint32_t first, uint32_t last, float fill),
                    i >= first && i < last ? x.at[i] : fill)
// clang-format on

#undef HEADRACE_BY_ELEMENT

template <uint32_t kCount>
HEADRACE_HANDLER Floats<kCount> elements_of(Floats<kCount> run) {
  return run;
}

/// Eight floats are two granules, and the second may be past the row's end.
template <class Run>
HEADRACE_HANDLER Run load(const View& view, uint32_t row, uint32_t col, uint32_t end) {
  if constexpr (Run::kSize == 1) {
    return Run(view.get(row, col));
  } else if (view.is_bf16) {
    const uint4 words = view.as<uint4>(row)[col / 8];
    const float2 pairs[]{ptx::unpack(words.x), ptx::unpack(words.y), ptx::unpack(words.z),
                         ptx::unpack(words.w)};
    return run_from<Run>([&](uint32_t i) { return i % 2 == 0 ? pairs[i / 2].x : pairs[i / 2].y; });
  } else {
    const float4* const from = view.as<float4>(row) + col / 4;
    const float4 low = from[0], high = from[col + 4 < end ? 1 : 0];
    const float all[]{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    return run_from<Run>([&](uint32_t i) { return all[i]; });
  }
}

template <uint32_t kCount>
HEADRACE_HANDLER void store(Floats<kCount> run, const View& view, uint32_t row, uint32_t col, uint32_t end) {
  const float* const x = run.at;
  if constexpr (kCount == 1) {
    view.set(row, col, x[0]);
  } else if (view.is_bf16) {
    view.as<uint4>(row)[col / 8] = {ptx::pack(x[0], x[1]), ptx::pack(x[2], x[3]), ptx::pack(x[4], x[5]),
                                    ptx::pack(x[6], x[7])};
  } else {
    float4* const to = view.as<float4>(row) + col / 4;
    to[0] = {x[0], x[1], x[2], x[3]};
    if (col + 4 < end) to[1] = {x[4], x[5], x[6], x[7]};
  }
}

template <op::Gpu On, class Visit>
HEADRACE_HANDLER void for_each_cell(On& on, uint32_t rows, uint32_t cols, Visit visit) {
  on.for_each_cell(rows, cols, visit);
}

/// A thread computes two runs before it stores either, so that it seldom waits for a read.
template <class Run, op::Gpu On, class Of>
HEADRACE_HANDLER void fill_quickly(On& on, const View& out, Of of) {
  constexpr uint32_t kThreads = On::kWarps * On::kLanes;
  const uint32_t cols = on.piece.cols, across = ceil_div(cols, Run::kSize), runs = on.piece.rows * across;
  const uint32_t inverse = INT32_MAX / across + 1;  // exact for as many runs as an arena holds
  const auto corner_of = [&](uint32_t number) {
    const uint32_t row = __umulhi(2 * number, inverse);
    return uint2{row, (number - row * across) * Run::kSize};
  };
#pragma unroll 1
  for (uint32_t number = on.warp() * On::kLanes + on.lane(); number < runs; number += 2 * kThreads) {
    const uint2 first = corner_of(number),
                second = corner_of(number + kThreads < runs ? number + kThreads : number);
    const Run of_first = of(first.x, first.y), of_second = of(second.x, second.y);
    store(of_first, out, first.x, first.y, cols);
    store(of_second, out, second.x, second.y, cols);
  }
  __syncwarp();
}

/// A thread writes a run, and neighbouring threads read neighbouring elements.
template <class Run, op::Gpu On>
HEADRACE_HANDLER void transpose(On& on, const View& from, const View& to, uint32_t rows, uint32_t cols) {
  on.for_each_cell(ceil_div(cols, Run::kSize), rows, [&](uint32_t number, uint32_t row) {
    const uint32_t col = number * Run::kSize;
    const auto source = [&](uint32_t i) { return min(col + i, cols - 1); };
    const Run run =
        from.is_bf16 ? run_from<Run>([&](uint32_t i) { return from_bf16(from.as<uint16_t>(source(i))[row]); })
                     : run_from<Run>([&](uint32_t i) { return from.as<float>(source(i))[row]; });
    store(run, to, row, col, cols);
  });
}

#include "ops/general/handlers.h"

}  // namespace on_gpu

#define HEADRACE_DEFINE_HANDLER(Operator)                                        \
  template <op::Gpu On>                                                          \
  HEADRACE_HANDLER void Operator::run(On& on) const {                            \
    on_gpu::handle<on_gpu::Floats<On::kManyRows ? kAlignedCols : 1>>(*this, on); \
  }
HEADRACE_FOR_EACH_GENERAL(HEADRACE_DEFINE_HANDLER)
#undef HEADRACE_DEFINE_HANDLER

}  // namespace headrace::general
