#include <array>
#include <numbers>

#include "isa/cpu_handler.h"
#include "ops/rope/op.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/rope/cpu.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu_vectors.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

/// Angles grow to the context's length, and Highway's sine is good only to 39,000.
HWY_INLINE float within_half_a_turn(double angle) {
  constexpr double kTurn = 2 * std::numbers::pi;
  constexpr double kNoFraction = 0x1.8p52;  // adding it rounds to a whole number, in code that vectorises
  return static_cast<float>(angle - (angle * (1 / kTurn) + kNoFraction - kNoFraction) * kTurn);
}

constexpr uint32_t kPairs = 16;

/// What some neighbouring pairs of every head are multiplied by.
struct Rotation {
  std::array<float, kPairs> factors{}, cos{}, sin{};
};

/// Of `count` pairs from the one with this number in x.
HWY_INLINE Rotation rotation_of(const ops::Rope& uop, uint32_t first, uint32_t count, int32_t position,
                                const float* frequencies) {
  Rotation rotation;
  std::array<float, kPairs> angles{};
  for (uint32_t pair = 0, i = (uop.phase / 2 + first) % (uop.head / 2); pair < count; ++pair) {
    angles[pair] = within_half_a_turn(static_cast<float>(position) * frequencies[i]);
    rotation.factors[pair] = uop.scaling.gain != 0 ? uop.scaling.of(position, frequencies[i]) : 1;
    if (++i == uop.head / 2) i = 0;
  }
  for (uint32_t pair = 0; pair < kPairs; pair += kLanes) {
    hn::StoreU(hn::Cos(kF32, hn::LoadU(kF32, &angles[pair])), kF32, &rotation.cos[pair]);
    hn::StoreU(hn::Sin(kF32, hn::LoadU(kF32, &angles[pair])), kF32, &rotation.sin[pair]);
  }
  return rotation;
}

HWY_INLINE void rotate(const Rotation& rotation, uint32_t pair, Vector& low, Vector& high) {
  const Vector factor = hn::LoadU(kF32, &rotation.factors[pair]), cos = hn::LoadU(kF32, &rotation.cos[pair]),
               sin = hn::LoadU(kF32, &rotation.sin[pair]);
  const Vector a = hn::Mul(low, factor), b = hn::Mul(high, factor);
  low = hn::Sub(hn::Mul(a, cos), hn::Mul(b, sin));
  high = hn::Add(hn::Mul(b, cos), hn::Mul(a, sin));
}

HWY_INLINE void rotate_halves(const Rotation& rotation, const Matrix& out, const Matrix& x, uint32_t count,
                              uint32_t half) {
  for (uint32_t pair = 0; pair < count; pair += kLanes) {
    Vector low = load(x, pair, count), high = load(x.from(0, half), pair, count);
    rotate(rotation, pair, low, high);
    store(low, out, pair, count);
    store(high, out.from(0, half), pair, count);
  }
}

HWY_INLINE void rotate_adjacent(const Rotation& rotation, const Matrix& out, const Matrix& x,
                                uint32_t count) {
  std::array<float, size_t{2} * kPairs> wide{};
  for (uint32_t col = 0; col < 2 * count; col += kLanes)
    hn::StoreU(load(x, col, 2 * count), kF32, &wide[col]);
  for (size_t pair = 0; pair < count; pair += kLanes) {
    Vector low, high;
    hn::LoadInterleaved2(kF32, &wide[2 * pair], low, high);
    rotate(rotation, pair, low, high);
    hn::StoreInterleaved2(low, high, kF32, &wide[2 * pair]);
  }
  for (uint32_t col = 0; col < 2 * count; col += kLanes)
    store(hn::LoadU(kF32, &wide[col]), out, col, 2 * count);
}

/// The sines are what takes time, so all heads share them.
void rotate_row(const ops::Rope& uop, const Matrix& out, const Matrix& x, int32_t position,
                const float* frequencies) {
  const uint32_t half = uop.head / 2, pairs = uop.cols / 2, distinct = std::min(half, pairs);
  for (uint32_t first = 0; first < distinct; first += kPairs) {
    const uint32_t count = std::min(kPairs, distinct - first);
    const Rotation rotation = rotation_of(uop, first, count, position, frequencies);
    for (uint32_t pair = first; pair < pairs; pair += half) {
      if (uop.adjacent) {
        rotate_adjacent(rotation, out.from(0, 2 * pair), x.from(0, 2 * pair), std::min(count, pairs - pair));
      } else {
        rotate_halves(rotation, out.from(0, 2 * pair - first), x.from(0, 2 * pair - first), count, half);
      }
    }
  }
}

}  // namespace
}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::cpu {

HWY_EXPORT(rotate_row);

void run(const ops::Rope& uop, Context& context) {
  const auto rotate = HWY_DYNAMIC_DISPATCH(rotate_row);
  const Matrix out = context.at(uop.out);
  const Matrix x = context.at(uop.x);
  for (uint32_t row = 0; row < uop.rows; ++row) {
    rotate(uop, out.from(row, 0), x.from(row, 0), *context.at(uop.positions).row<int32_t>(row),
           context.at(uop.frequencies).row<float>(uop.by_row ? row : 0));
  }
}

}  // namespace headrace::cpu
#endif
