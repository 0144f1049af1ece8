// The CPU's runs, for handlers.h.
#include <cmath>

#include "ops/general/op.h"
#include "ops/general/team.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/general/cpu.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu_vectors.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::general::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
namespace vectors = cpu::HWY_NAMESPACE;
using vectors::kF32, vectors::Vector;

template <uint32_t kVectors>
struct Floats : vectors::Vectors<kVectors> {
  static constexpr uint32_t kCount = kVectors;

  HWY_INLINE explicit Floats(float all)
      : Floats(vectors::vectors_of<kCount>([&](uint32_t /*i*/) HWY_ATTR { return hn::Set(kF32, all); })) {}
  // NOLINTNEXTLINE(google-explicit-constructor)
  HWY_INLINE Floats(const vectors::Vectors<kCount>& run) : vectors::Vectors<kCount>(run) {}
};

HWY_INLINE Vector maximum_of(Vector a, Vector b) {
  return hn::IfThenElse(hn::Or(hn::Gt(a, b), hn::IsNaN(a)), a, b);
}
HWY_INLINE Vector minimum_of(Vector a, Vector b) {
  return hn::IfThenElse(hn::Or(hn::Lt(a, b), hn::IsNaN(a)), a, b);
}

/// Highway's is defined only for positive finite numbers. For all others but zero, the root has the answer.
HWY_INLINE Vector log_of(Vector x) {
  const Vector zero = hn::Zero(kF32), infinity = hn::Set(kF32, INFINITY), usual = hn::Log(kF32, x);
  const auto is_usual = hn::And(hn::Gt(x, zero), hn::Lt(x, infinity));
  if (hn::AllTrue(kF32, is_usual)) return usual;
  return hn::IfThenElse(is_usual, usual, hn::IfThenElse(hn::Eq(x, zero), hn::Neg(infinity), hn::Sqrt(x)));
}

/// For the vector that starts at element `lane` of a run.
HWY_INLINE Vector keep_of(Vector x, uint32_t lane, uint32_t first, uint32_t last, float fill) {
  const auto below = [&](uint32_t end) HWY_ATTR {
    return hn::FirstN(kF32, std::clamp(end, lane, lane + vectors::kLanes) - lane);
  };
  return hn::IfThenElse(hn::AndNot(below(first), below(last)), x, hn::Set(kF32, fill));
}

#define HEADRACE_BY_VECTOR(signature, each)                                        \
  template <uint32_t kCount, class Run = Floats<kCount>>                           \
  HWY_INLINE Floats<kCount> signature {                                            \
    return vectors::vectors_of<kCount>([&](uint32_t i) HWY_ATTR { return each; }); \
  }

// clang-format off
HEADRACE_BY_VECTOR(operator+(Floats<kCount> a, Run b), hn::Add(a.at[i], b.at[i]))
HEADRACE_BY_VECTOR(operator-(Floats<kCount> a, Run b), hn::Sub(a.at[i], b.at[i]))
HEADRACE_BY_VECTOR(operator*(Floats<kCount> a, Run b), hn::Mul(a.at[i], b.at[i]))
HEADRACE_BY_VECTOR(fma(Floats<kCount> a, Run b, Run c), hn::MulAdd(a.at[i], b.at[i], c.at[i]))
HEADRACE_BY_VECTOR(quotient(Floats<kCount> a, Run b), hn::Div(a.at[i], b.at[i]))
HEADRACE_BY_VECTOR(maximum(Floats<kCount> a, Run b), maximum_of(a.at[i], b.at[i]))
HEADRACE_BY_VECTOR(minimum(Floats<kCount> a, Run b), minimum_of(a.at[i], b.at[i]))
HEADRACE_BY_VECTOR(root(Floats<kCount> x), hn::Sqrt(x.at[i]))
HEADRACE_BY_VECTOR(abs(Floats<kCount> x), hn::Abs(x.at[i]))
HEADRACE_BY_VECTOR(exp(Floats<kCount> x), vectors::exp(x.at[i]))
HEADRACE_BY_VECTOR(log(Floats<kCount> x), log_of(x.at[i]))
HEADRACE_BY_VECTOR(tanh(Floats<kCount> x), hn::IfThenElse(hn::IsNaN(x.at[i]), x.at[i], hn::Tanh(kF32, x.at[i])))
HEADRACE_BY_VECTOR(quick_exp2(Floats<kCount> x), vectors::quick_exp2(x.at[i]))
HEADRACE_BY_VECTOR(quick_inverse(Floats<kCount> x), hn::Div(hn::Set(kF32, 1), x.at[i]))
HEADRACE_BY_VECTOR(rough_quotient(Floats<kCount> a, Run b), hn::Div(a.at[i], b.at[i]))
HEADRACE_BY_VECTOR(rough_root(Floats<kCount> x), hn::Sqrt(x.at[i]))
HEADRACE_BY_VECTOR(rough_log(Floats<kCount> x), log_of(x.at[i]))
HEADRACE_BY_VECTOR(keep(Floats<kCount> x, uint32_t first, uint32_t last, float fill),
                   keep_of(x.at[i], i * vectors::kLanes, first, last, fill))
// clang-format on
#undef HEADRACE_BY_VECTOR

template <uint32_t kCount>
HWY_INLINE auto elements_of(Floats<kCount> run) {
  struct {
    float at[Floats<kCount>::kSize];
  } elements{};
  for (size_t i = 0; i < kCount; ++i) hn::StoreU(run.at[i], kF32, elements.at + i * vectors::kLanes);
  return elements;
}

HWY_INLINE cpu::Matrix row_of(const op::CpuView& view, uint32_t row, DType dtype) {
  return {view.as<std::byte>(row), view.pitch, dtype};
}

template <class Run>
HWY_INLINE Run load(const op::CpuView& view, uint32_t row, uint32_t col, uint32_t end) {
  return view.is_bf16 ? vectors::load_run<Run::kCount>(row_of(view, row, DType::kBf16), col, end)
                      : vectors::load_run<Run::kCount>(row_of(view, row, DType::kF32), col, end);
}

template <uint32_t kCount>
HWY_INLINE void store(const vectors::Vectors<kCount>& run, const op::CpuView& view, uint32_t row,
                      uint32_t col, uint32_t end) {
  view.is_bf16 ? vectors::store_run(run, row_of(view, row, DType::kBf16), col, end)
               : vectors::store_run(run, row_of(view, row, DType::kF32), col, end);
}

/// That of op::Cpu is compiled for no instruction set, and so could not take in `visit`.
template <class Visit>
void for_each_cell(op::Cpu& /*on*/, uint32_t rows, uint32_t cols, Visit visit) {
  for (uint32_t row = 0; row < rows; ++row) {
    for (uint32_t col = 0; col < cols; ++col) visit(row, col);
  }
}

template <class Run, class Of>
HWY_INLINE void fill_quickly(op::Cpu& on, const op::CpuView& out, Of of) {
  const uint32_t cols = on.piece.cols;
  for_each_cell(on, on.piece.rows, ceil_div(cols, Run::kSize), [&](uint32_t row, uint32_t number) HWY_ATTR {
    store(of(row, number * Run::kSize), out, row, number * Run::kSize, cols);
  });
}

/// By squares of vectors. Each round takes the even and the odd elements apart, and so moves one bit of an
/// element's column into its row.
template <class Run>
HWY_INLINE void transpose(op::Cpu& on, op::CpuView from, op::CpuView to, uint32_t rows, uint32_t cols) {
  constexpr uint32_t kSide = vectors::kLanes;
  for_each_cell(on, ceil_div(rows, kSide), ceil_div(cols, kSide), [&](uint32_t down, uint32_t across) {
    const uint32_t row = down * kSide, col = across * kSide;
    Vector square[kSide];
    for (uint32_t i = 0; i < kSide; ++i)
      square[i] = load<Floats<1>>(from, std::min(col + i, cols - 1), row, rows).at[0];
#if HWY_TARGET != HWY_SCALAR
#pragma GCC unroll 4
    for (uint32_t bit = 1; bit < kSide; bit *= 2) {
      Vector next[kSide];
#pragma GCC unroll 8
      for (uint32_t i = 0; i < kSide / 2; ++i) {
        next[i] = hn::ConcatEven(kF32, square[2 * i + 1], square[2 * i]);
        next[kSide / 2 + i] = hn::ConcatOdd(kF32, square[2 * i + 1], square[2 * i]);
      }
#pragma GCC unroll 16
      for (uint32_t i = 0; i < kSide; ++i) square[i] = next[i];
    }
#endif
    for (uint32_t i = 0; i < std::min(kSide, rows - row); ++i)
      store<1>({{square[i]}}, to, row + i, col, cols);
  });
}

#include "ops/general/handlers.h"

using Long = Floats<vectors::kLongRun>;

void handle_in_runs(const auto& op, op::Cpu& on) { handle<Long>(op, on); }

// A fold along a row ends by combining the elements of a run one by one, so its runs are short.
void handle_in_runs(const LayerNorm& op, op::Cpu& on) { handle<Floats<1>>(op, on); }
void handle_in_runs(const Reduce& op, op::Cpu& on) {
  op.axis == 0 ? handle<Long>(op, on) : handle<Floats<1>>(op, on);
}

// GCC does not flatten what an HWY_INLINE function calls, so none may lie between an entry and its loops.
#define HEADRACE_DEFINE_ENTRY(Operator) \
  HWY_FLATTEN void run_##Operator(Operator op, op::Cpu on) { handle_in_runs(op, on); }
HEADRACE_FOR_EACH_GENERAL(HEADRACE_DEFINE_ENTRY)
#undef HEADRACE_DEFINE_ENTRY

}  // namespace
}  // namespace headrace::general::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::general {

#define HEADRACE_DEFINE_HANDLER(Operator) \
  HWY_EXPORT(run_##Operator);             \
  void Operator::run(op::Cpu& on) const { HWY_DYNAMIC_DISPATCH(run_##Operator)(*this, on); }
HEADRACE_FOR_EACH_GENERAL(HEADRACE_DEFINE_HANDLER)

}  // namespace headrace::general
#endif
