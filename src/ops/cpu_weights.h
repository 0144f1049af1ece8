// Weights of every encoding as float32 vectors. formats/atoms.h says what an atom's bytes mean. Highway
// includes this once for each target that it compiles.
//
// Each lane of a vector makes one *pair* of neighbouring columns. It looks up the word of the atom's row that
// holds the pair, and shifts the pair out of it. So the columns come in the same order whatever the encoding.
#if defined(HEADRACE_OPS_CPU_WEIGHTS_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADRACE_OPS_CPU_WEIGHTS_H
#undef HEADRACE_OPS_CPU_WEIGHTS_H
#else
#define HEADRACE_OPS_CPU_WEIGHTS_H
#endif

#include <array>
#include <bit>

#include "formats/atoms.h"
#include "ops/cpu_vectors.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {

/// kStep columns of a row of weights.
struct Step {
  Vector even, odd;
};

constexpr uint32_t kStep = 2 * kLanes;

// A word holds two bf16. A shift makes the even one a float and a mask the odd one, with no shuffle.
HWY_INLINE Vector even_of(Words pairs) { return hn::BitCast(kF32, hn::ShiftLeft<16>(pairs)); }
HWY_INLINE Vector odd_of(Words pairs) { return hn::BitCast(kF32, hn::And(pairs, hn::Set(kU32, 0xFFFF0000))); }
HWY_INLINE Step split(Words pairs) { return {even_of(pairs), odd_of(pairs)}; }

/// A constant for each pair of an atom's row.
class PairTable {
 public:
  /// `entry(share, pair)` is given which of the row's four shares has the pair, and which of its eight it is.
  template <class Entry>
  consteval explicit PairTable(Entry entry) {
    for (uint32_t share = 0; share < 4; ++share) {
      for (uint32_t pair = 0; pair < formats::kLanePairs; ++pair)
        entries_[formats::col_of(share, 2 * pair) / 2] = entry(share, pair);
    }
  }

  /// Those of the step that starts at `col`.
  HWY_INLINE Words at(uint32_t col) const { return hn::Load(kU32, entries_ + col / 2); }

 private:
  alignas(64) uint32_t entries_[kAtomCols / 2] = {};
};

/// For each lane, one of the kCount words at `table`. `Tag` is a parameter because a target with one lane has
/// no half vectors, so that branch must not be compiled.
template <uint32_t kCount, class Tag = decltype(kU32)>
HWY_INLINE Words look_up(const void* table, Words indices) {
  const auto* words = static_cast<const uint32_t*>(table);
  if constexpr (kLanes == 1) {
    return hn::LoadU(kU32, words + hn::GetLane(indices));
  } else if constexpr (kCount < kLanes) {
    const Words all = ZeroExtendVector(Tag(), hn::LoadU(hn::Half<Tag>(), words));
    return hn::TableLookupLanes(all, hn::IndicesFromVec(kU32, indices));
  } else if constexpr (kCount == kLanes) {
    return hn::TableLookupLanes(hn::LoadU(kU32, words), hn::IndicesFromVec(kU32, indices));
  } else {
    constexpr uint32_t kHalf = kCount / 2;
    const Words within = hn::And(indices, hn::Set(kU32, kHalf - 1));
    return hn::IfThenElse(hn::Eq(within, indices), look_up<kHalf>(words, within),
                          look_up<kHalf>(words + kHalf, within));
  }
}

/// The word that holds each pair of a step, where the shares have their pairs in order in kWords words each.
template <uint32_t kWords>
HWY_INLINE Words words_of(const formats::Words<kWords>* shares, uint32_t row, uint32_t col) {
  static constexpr PairTable kWord(
      [](uint32_t share, uint32_t pair) { return share * kWords + pair * kWords / formats::kLanePairs; });
  return look_up<4 * kWords>(shares + size_t{4} * row, kWord.at(col));
}

/// From words that have two pairs of bytes each, puts the pair's bytes at byte kByte of each half, among
/// zeros.
template <uint32_t kByte>
HWY_INLINE Words spread_bytes(Words words, uint32_t col) {
  static constexpr PairTable kBytes([](uint32_t share, uint32_t pair) {
    const uint32_t first = share % kLanes * 4 + pair % 2 * 2;  // within 16 bytes of the vector
    return (first | (first + 1) << 16) << 8 * kByte | 0x80008000 >> 8 * kByte;
  });
  return hn::TableLookupBytesOr0(words, kBytes.at(col));
}

// widen_step() gives the step from `col` of an atom's row. A quantised weight is exactly its code's value
// times its scale, and is not rounded to bf16.

HWY_INLINE Step widen_step(const formats::Bf12Atom& atom, uint32_t row, uint32_t col) {
  static constexpr PairTable kRotation([](uint32_t /*share*/, uint32_t pair) { return pair / 2 % 2 * 4; });
  static constexpr PairTable kNumber(
      [](uint32_t share, uint32_t pair) { return share * formats::kLanePairs + pair; });
  const Words word = words_of(atom.high, row, col), left = kRotation.at(col);
  const Words right = hn::And(hn::Sub(hn::Zero(kU32), left), hn::Set(kU32, 31));
  const Words stored =
      hn::And(hn::Or(word << left, word >> right), hn::Set(kU32, formats::Bf12Atom::kStoredBits));
  const Words high = hn::Add(stored, hn::Set(kU32, atom.base[row] * 0x01010101U));
  Words pairs = hn::Or(spread_bytes<0>(words_of(atom.low, row, col), col), spread_bytes<1>(high, col));

  for (uint64_t escapes = atom.escapes; HWY_UNLIKELY(escapes != 0); escapes >>= 16) {
    const uint32_t number = formats::Bf12Atom::escaped_pair(escapes) - 4 * row * formats::kLanePairs;
    const Words flipped = hn::Set(kU32, formats::Bf12Atom::flipped_bits(escapes));
    pairs = hn::Xor(pairs, hn::IfThenElseZero(hn::Eq(kNumber.at(col), hn::Set(kU32, number)), flipped));
  }
  return split(pairs);
}

/// The float16 in the high half of each word. No float32 on the way is subnormal, which would be slow.
HWY_INLINE Vector from_high_f16(Words words) {
  const Words magnitude = hn::ShiftRight<3>(hn::And(words, hn::Set(kU32, 0x7FFF0000)));
  const Vector normal = hn::BitCast(kF32, hn::Add(magnitude, hn::Set(kU32, (127 - 15) << 23)));
  const Vector size = hn::Min(normal, hn::MulSub(normal, hn::Set(kF32, 2), hn::Set(kF32, 0x1p-14F)));
  const Vector not_finite = hn::IfThenElseZero(hn::Ge(size, hn::Set(kF32, 0x1p16F)), hn::Set(kF32, INFINITY));
  return hn::CopySignToAbs(hn::Or(size, not_finite), hn::BitCast(kF32, words));
}

HWY_INLINE Step widen_step(const formats::F16Atom& atom, uint32_t row, uint32_t col) {
  static constexpr PairTable kWord([](uint32_t share, uint32_t pair) { return share * 4 + pair % 4; });
  const Words pairs = look_up<16>(&atom.pairs[col / 32][size_t{4} * row], kWord.at(col));
  return {from_high_f16(hn::ShiftLeft<16>(pairs)), from_high_f16(pairs)};
}

HWY_INLINE Step widen_step(const formats::Fp8Atom& atom, uint32_t row, uint32_t col) {
  // As in Fp8Atom::widen(), the scale makes up for the exponent's bias.
  const auto codes = hn::BitCast(kI32, spread_bytes<1>(words_of(atom.codes, row, col), col));
  const auto mask = hn::BitCast(kI32, hn::Set(kU32, 0x87F00000));
  const Vector even = hn::BitCast(kF32, hn::And(hn::ShiftRight<4>(hn::ShiftLeft<16>(codes)), mask));
  const Vector odd = hn::BitCast(kF32, hn::And(hn::ShiftRight<4>(codes), mask));
  const Vector scale = hn::Set(kF32, from_bf16(atom.scales[row]));
  return {hn::Mul(even, scale), hn::Mul(odd, scale)};
}

template <Encoding kIs, uint32_t kGroup>
HWY_INLINE Step widen_step(const formats::Int4AtomOf<kIs, kGroup>& atom, uint32_t row, uint32_t col) {
  static constexpr PairTable kShift([](uint32_t /*share*/, uint32_t pair) { return pair % 4 * 4; });
  // As the last bits of a bf16 2, a nibble is worth 2 + nibble * kUnit.
  const Words nibbles = words_of(atom.codes, row, col) >> kShift.at(col);
  const Step biased =
      split(hn::OrAnd(hn::Set(kU32, formats::pair_of_power(1)), nibbles, hn::Set(kU32, 0x000F000F)));
  const Words group = hn::Set(kU32, atom.groups[row].at[col / kGroup]);
  const Vector scale = even_of(group), offset = hn::Mul(hn::Sub(odd_of(group), hn::Set(kF32, 2)), scale);
  return {hn::MulAdd(biased.even, scale, offset), hn::MulAdd(biased.odd, scale, offset)};
}

/// The magnitude of an E2M1 is at the bottom of each word, and its sign at the top of another. The result is
/// its value over the factor by which its scale is stored.
template <class Atom>
HWY_INLINE Vector from_e2m1(Words magnitudes, Words signs) {
  static constexpr auto kSizes = [] {
    const auto unit = std::bit_cast<float>((127 - Atom::kScalePower) << 23);
    auto sizes = std::to_array<float>({0, 0.5, 1, 1.5, 2, 3, 4, 6});
    for (float& size : sizes) size *= unit;
    return std::bit_cast<std::array<uint32_t, 8>>(sizes);
  }();
  const Words size = look_up<8>(kSizes.data(), hn::And(magnitudes, hn::Set(kU32, 7)));
  return hn::BitCast(kF32, hn::OrAnd(size, signs, hn::Set(kU32, 0x80000000)));
}

template <Encoding kIs, uint32_t kGroup>
HWY_INLINE Step widen_step(const formats::Fp4AtomOf<kIs, kGroup>& atom, uint32_t row, uint32_t col) {
  using Atom = formats::Fp4AtomOf<kIs, kGroup>;
  static constexpr PairTable kShift(
      [](uint32_t /*share*/, uint32_t pair) { return Atom::move_of(pair % 4).shift; });
  static constexpr PairTable kMask(
      [](uint32_t /*share*/, uint32_t pair) { return Atom::move_of(pair % 4).mask; });
  static constexpr PairTable kFactor(
      [](uint32_t /*share*/, uint32_t pair) { return Atom::move_of(pair % 4).factor; });
  static constexpr PairTable kScaleShift(
      [](uint32_t share, uint32_t pair) { return formats::col_of(share, 2 * pair) / kGroup % 2 * 16; });
  const Words bits =
      hn::Mul(hn::And(words_of(atom.codes, row, col) >> kShift.at(col), kMask.at(col)), kFactor.at(col));
  const Vector scale = even_of(hn::Set(kU32, atom.scales[row].at[col / kGroup / 2]) >> kScaleShift.at(col));
  return {hn::Mul(from_e2m1<Atom>(hn::ShiftRight<6>(bits), hn::ShiftLeft<16>(bits)), scale),
          hn::Mul(from_e2m1<Atom>(hn::ShiftRight<22>(bits), bits), scale)};
}

}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
