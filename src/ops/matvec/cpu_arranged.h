// Dot products with fp8 and int4 weights, whose codes stay where they lie. Putting them in the order of x
// would take longer than reading them from memory, so x is *arranged* in theirs. Highway includes this once
// for each target that it compiles.
//
// A row of an atom is some words, each with a code at each of several *positions*. For each position, an
// arranged x has the element that goes with each word's code there. If there are zero points, it then has the
// sum of each word's elements. Where a vector holds two rows of words, x has all of this twice.
#if defined(HEADRACE_OPS_MATVEC_CPU_ARRANGED_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADRACE_OPS_MATVEC_CPU_ARRANGED_H
#undef HEADRACE_OPS_MATVEC_CPU_ARRANGED_H
#else
#define HEADRACE_OPS_MATVEC_CPU_ARRANGED_H
#endif

#include <algorithm>
#include <array>
#include <cstring>

#include "ops/matvec/cpu_dot_block.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {

template <uint32_t kCount>
consteval std::array<uint32_t, kCount> table_of(auto entry) {
  std::array<uint32_t, kCount> table{};
  for (uint32_t i = 0; i < kCount; ++i) table[i] = entry(i);
  return table;
}

/// How an atom's words are read. A code, times its element of x and x_factor(), times its group's scale and
/// kSumFactor, is a term of the dot product.
template <class Atom>
struct Codes;

template <>
struct Codes<formats::Fp8Atom> {
  static constexpr uint32_t kPositions = 4;
  static constexpr bool kHasZeros = false;
  /// A code falls short of its value by 2^120, so its product with x itself would underflow.
  static constexpr float kSumFactor = 0x1p-60F;
  static constexpr float x_factor(uint32_t /*position*/) { return 1 / kSumFactor; }

  /// The position of one of a word's weights, in the order of their columns.
  static constexpr uint32_t position_of(uint32_t weight) { return weight; }

  HWY_INLINE static Vector at(Words words, uint32_t position) {
    const auto on_top = hn::BitCast(kI32, hn::ShiftLeftSame(words, static_cast<int>(24 - 8 * position)));
    return hn::BitCast(kF32,
                       hn::And(hn::BitCast(kU32, hn::ShiftRight<4>(on_top)), hn::Set(kU32, 0x87F00000)));
  }

  /// For the vector that starts at one of the atom's words: its scales as `even`, and as `odd` what its zero
  /// points add for each unit of x.
  HWY_INLINE static Step group_of(const formats::Fp8Atom& atom, uint32_t word) {
    const uint32_t row = word / (kAtomCols / kPositions);
    uint32_t two_scales = 0;
    std::memcpy(&two_scales, &atom.scales[row - row % 2], sizeof two_scales);
    const Words both = hn::Set(kU32, two_scales);
    return {row % 2 == 0 ? even_of(both) : odd_of(both), hn::Zero(kF32)};
  }
};

template <Encoding kIs, uint32_t kGroup>
struct Codes<formats::Int4AtomOf<kIs, kGroup>> {
  using Atom = formats::Int4AtomOf<kIs, kGroup>;
  static constexpr uint32_t kPositions = 8;
  static constexpr bool kHasZeros = true;
  static constexpr float kSumFactor = 1;
  static constexpr float x_factor(uint32_t position) {
    return Atom::kUnit / static_cast<float>(is_top(position) ? 1 : 1 << 4 * position);
  }

  static constexpr uint32_t position_of(uint32_t weight) { return weight / 2 + weight % 2 * 4; }

  /// The top nibble is shifted down, since it would be taken for a sign. The others are only masked.
  HWY_INLINE static Vector at(Words words, uint32_t position) {
    const Words own =
        is_top(position) ? hn::ShiftRight<28>(words) : hn::And(words, hn::Set(kU32, 0xFU << 4 * position));
    return hn::ConvertTo(kF32, hn::BitCast(kI32, own));
  }

  HWY_INLINE static Step group_of(const Atom& atom, uint32_t word) {
    static constexpr auto kGroupOf = table_of<kAtomRows * kAtomCols / kPositions>(
        [](uint32_t own) { return own / 8 * Atom::kGroups + own % 2 * (Atom::kGroups - 1); });
    return split(look_up<kAtomRows * Atom::kGroups>(atom.groups, hn::LoadU(kU32, &kGroupOf[word])));
  }

 private:
  static constexpr bool is_top(uint32_t position) { return position + 1 == kPositions; }
};

template <class Atom>
concept TakesArrangedX = requires { Codes<Atom>::kPositions; };

template <TakesArrangedX Atom>
class Arranged {
  using Own = Codes<Atom>;
  static constexpr uint32_t kPositions = Own::kPositions, kRowWords = kAtomCols / kPositions;
  static constexpr uint32_t kPeriod = std::max(kRowWords, kLanes);  // the floats of x for one position

 public:
  static constexpr uint32_t kAtomFloats = (kPositions + (Own::kHasZeros ? 1 : 0)) * kPeriod;
  static constexpr uint32_t kRunLanes = std::min(kRowWords, kLanes);  // as for a DotBlock

  /// One atom's columns of a row of x.
  HWY_INLINE static void arrange(const uint16_t* x, float* to) {
    static constexpr auto kPairs = table_of<kPositions / 2 * kPeriod>([](uint32_t i) {
      const uint32_t weight = i % kRowWords * kPositions + i / kPeriod * 2;  // of the row's four shares
      return formats::col_of(weight / 16, weight % 16) / 2;
    });
    for (uint32_t lane = 0; lane < kPeriod; lane += kLanes) {
      Vector sum = hn::Zero(kF32);
      HWY_UNROLL(8)
      for (uint32_t weight = 0; weight < kPositions; ++weight) {
        const Words pairs = look_up<kAtomCols / 2>(x, hn::LoadU(kU32, &kPairs[weight / 2 * kPeriod + lane]));
        const Vector own = weight % 2 == 0 ? even_of(pairs) : odd_of(pairs);
        const uint32_t position = Own::position_of(weight);
        hn::Store(hn::Mul(own, hn::Set(kF32, Own::x_factor(position))), kF32, to + position * kPeriod + lane);
        sum = hn::Add(sum, own);
      }
      if constexpr (Own::kHasZeros) hn::Store(sum, kF32, to + kPositions * kPeriod + lane);
    }
  }

  /// Adds kCount rows of an atom, from row `first` on. `x` starts at the atom's part.
  template <uint32_t kRows, uint32_t kCount>
  HWY_INLINE static void add(DotBlock<kRows, kCount, kRunLanes>& block, const WideRows& x, const Atom& atom,
                             uint32_t first) {
    HWY_UNROLL(16)
    for (uint32_t word = 0; word < kCount * kRowWords; word += kLanes) {
      const uint32_t at = first * kRowWords + word;
      const Words words = hn::LoadU(kU32, reinterpret_cast<const uint32_t*>(atom.codes) + at);
      const Step group = Own::group_of(atom, at);
      const float* const own = x.data + word % kPeriod;
      Vector dots[kRows];
      HWY_UNROLL(8)
      for (uint32_t position = 0; position < kPositions; ++position) {
        const Vector codes = Own::at(words, position);
        HWY_UNROLL(4)
        for (uint32_t i = 0; i < kRows; ++i) {
          const Vector elements = hn::Load(kF32, own + size_t{i} * x.stride + position * kPeriod);
          dots[i] = position == 0 ? hn::Mul(codes, elements) : hn::MulAdd(codes, elements, dots[i]);
        }
      }
      HWY_UNROLL(4)
      for (uint32_t i = 0; i < kRows; ++i) {
        if constexpr (Own::kHasZeros)
          dots[i] = hn::MulAdd(group.odd, hn::Load(kF32, own + size_t{i} * x.stride + kPositions * kPeriod),
                               dots[i]);
        Vector& sum = block.of(i, word / kPeriod);
        sum = hn::MulAdd(dots[i], group.even, sum);
      }
    }
  }
};

}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
