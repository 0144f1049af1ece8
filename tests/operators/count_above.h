// An operator of the full form, from outside the tree: i32 out [rows, 1] = how many elements of each row of a
// [rows, cols] are above `limit`.
#pragma once

#include "isa/operator.h"

#ifdef __CUDACC__
#include "isa/gpu_handler.cuh"
#else
#include "check/rules.h"
#include "graph/op.h"
#include "isa/cpu_handler.h"
#include "ops/apply/op.h"
#endif

namespace headrace::samples {

struct CountAbove {
  static constexpr Mnemonic kMnemonics[]{{.name = "count_above"}};

  Place out, a;
  uint32_t rows = 0, cols = 0;
  float limit = 0;

  void fields(auto field) { HEADRACE_FIELDS(field, out, a, rows, cols, limit); }
  void signature(Signature& s) const;
  void matches(check::Fit& f) const;
  static Value add(ops::Call& call);
  struct Gpu;
};

#ifdef __CUDACC__

struct CountAbove::Gpu {
  template <class Context>
  __device__ __forceinline__ static void run(Context& context, const CountAbove& uop) {
    for_each_cell(context, uop.rows, 1, [&](uint32_t row, uint32_t /*col*/) {
      int32_t count = 0;
      for (uint32_t col = 0; col < uop.cols; ++col)
        count += context.view(uop.a).get(row, col) > uop.limit ? 1 : 0;
      *context.view(uop.out).template as<int32_t>(row) = count;
    });
    __syncwarp();
  }
};

#else

inline void run(const CountAbove& uop, cpu::Context& context) {
  for (uint32_t row = 0; row < uop.rows; ++row) {
    int32_t count = 0;
    for (uint32_t col = 0; col < uop.cols; ++col)
      count += context.at(uop.a).view().get(row, col) > uop.limit ? 1 : 0;
    *context.at(uop.out).row<int32_t>(row) = count;
  }
}

inline void CountAbove::signature(Signature& s) const {
  s.size(rows, kMaxRows);
  s.size(cols, kMaxCols);
  s.writes(out, {DType::kI32}, rows, 1);
  s.reads(a, Signature::kReal, rows, cols);
}

inline void CountAbove::matches(check::Fit& f) const {
  f.needs(0, f.row, 0);
  f.field("cols", cols, f.shape(0).cols);
  f.field("limit", limit, f.real("limit"));
}

inline Value CountAbove::add(ops::Call& call) {
  call.expect({"a"}, {"limit"});
  const Shape shape = call.graph[call.inputs[0]].shape;
  const float limit = call.real("limit", 0);
  Op op{.name = "count_above",
        .attributes = {{"limit", limit}},
        .reaches = {Reach::kWindow},
        .grain = {.bytes = uint64_t{4} * shape.cols}};
  op.evaluate = [=](Matrices in, const Matrix& out) {
    for (uint32_t row = 0; row < out.rows; ++row) {
      const auto count =
          std::ranges::count_if(std::span(&in[0](row, 0), shape.cols), [&](float x) { return x > limit; });
      out(row, 0) = bits_as<float>(static_cast<int32_t>(count));
    }
  };
  op.lower = [=](Lowering& lowering, const Region& region) {
    CountAbove uop{.rows = region.rows, .cols = shape.cols, .limit = limit};
    uop.a = lowering.operand(0, {region.row, region.rows, 0, shape.cols});
    uop.out = lowering.result();
    return lowering.compute(uop);
  };
  return call.graph.add(op, call.inputs, {DType::kI32, shape.rows, 1});
}

#endif

}  // namespace headrace::samples
