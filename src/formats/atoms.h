// The bytes of each packed encoding's atom, and how they widen to bf16.
//
// Weights lie in the order in which the tensor cores take them from registers. Lane l of a warp has row l / 4
// of the atom, and of that row 8 *pairs*: pair j is columns 8j + 2 (l % 4) and the next. So pair j of all the
// lanes is one 8 x 8 fragment, for `mma` and `wgmma` alike. Each atom type has
//
//   Share share(lane)               a lane's bytes, which it reads in one go
//   LanePairs widen(share, term)    its weights. They are the sum of kTerms such terms
//
// One with escapes widens in three stages instead: high_bytes(), patch() and joined().
#pragma once

#include <cstdint>

#include "formats/numbers.h"
#include "formats/pairs.h"
#include "isa/encoding.h"

namespace headrace::formats {

constexpr uint32_t kAtomLanes = 32, kLanePairs = 8;

template <uint32_t kCount>
struct alignas(kCount < 4 ? 4 * kCount : 16) Words {
  uint32_t at[kCount];
};

using LanePairs = Words<kLanePairs>;

/// The column of a lane's weight, of which it has 16.
HEADRACE_PORTABLE constexpr uint32_t col_of(uint32_t lane, uint32_t weight) {
  return weight / 2 * 8 + lane % 4 * 2 + weight % 2;
}

/// bf16 in 12 bits, with nothing lost. A weight keeps its low byte and its sign. The other seven bits of its
/// high byte are stored as three, above the `base` of its row: that is a window of 16 exponents. About one
/// weight in 10,000 is outside its window, and an *escape* patches it.
struct Bf12Atom {
  static constexpr Encoding kEncoding = Encoding::kBf12;
  static constexpr uint32_t kTerms = 1, kEscapes = 4;
  static constexpr uint32_t kWindow = 8;               // of high bytes, without their signs
  static constexpr uint32_t kStoredBits = 0x87878787;  // of four high bytes

  Words<4> low[kAtomLanes];
  /// A word has four high bytes in its kStoredBits, and the next four once it is rotated left by 4.
  Words<2> high[kAtomLanes];
  uint8_t base[kAtomRows];
  /// Each has 16 bits: a lane, one of its 16 weights, and 7 bits to flip in its high byte. Zeros come last.
  uint64_t escapes;

  struct Share {
    Words<4> low;
    Words<2> high;
    uint32_t base;
    uint64_t escapes;
  };

  HEADRACE_PORTABLE Share share(uint32_t lane) const {
    return {low[lane], high[lane], base[lane / 4], escapes};
  }

  /// Those of weights that have escapes are wrong until they are patched.
  HEADRACE_PORTABLE static Words<4> high_bytes(const Share& share) {
    Words<4> bytes;
    HEADRACE_UNROLLED
    for (uint32_t i = 0; i < 4; ++i) {
      const uint32_t word = share.high.at[i / 2], stored = i % 2 == 0 ? word : word << 4 | word >> 28;
      bytes.at[i] = share.base * 0x01010101 + (stored & kStoredBits);
    }
    return bytes;
  }

  /// Applies the first of `escapes`. One of zero changes nothing.
  HEADRACE_PORTABLE static void patch(uint64_t escapes, uint32_t lane, Words<4>& high_bytes) {
    const auto escape = static_cast<uint32_t>(escapes);
    const uint32_t word = (escape >> 9 & 0x7F) - lane * 4, flipped = (escape & 0x7F) << (escape >> 4 & 24);
    HEADRACE_UNROLLED
    for (uint32_t i = 0; i < 4; ++i) {
      if (i == word) high_bytes.at[i] ^= flipped;
    }
  }

  HEADRACE_PORTABLE static LanePairs joined(const Share& share, const Words<4>& high_bytes) {
    LanePairs pairs;
    HEADRACE_UNROLLED
    for (uint32_t i = 0; i < kLanePairs; ++i)
      pairs.at[i] = permute(share.low.at[i / 2], high_bytes.at[i / 2], i % 2 == 0 ? 0x5140 : 0x7362);
    return pairs;
  }

  /// Which of the atom's pairs the first of `escapes` patches, counted lane by lane.
  HEADRACE_PORTABLE static uint32_t escaped_pair(uint32_t escapes) { return escapes >> 8 & 0xFF; }
  HEADRACE_PORTABLE static uint32_t flipped_bits(uint32_t escapes) {
    return (escapes & 0x7F) << ((escapes & 0x80) != 0 ? 24 : 8);
  }
};

/// float16 has three bits more than bf16, so it widens to two terms: its first 8 bits, and the rest.
struct F16Atom {
  static constexpr Encoding kEncoding = Encoding::kF16;
  static constexpr uint32_t kTerms = 2;

  Words<4> pairs[2][kAtomLanes];

  struct Share {
    Words<4> pairs[2];
  };

  HEADRACE_PORTABLE Share share(uint32_t lane) const { return {{pairs[0][lane], pairs[1][lane]}}; }

  HEADRACE_PORTABLE static LanePairs widen(const Share& share, uint32_t term) {
    const auto term_of = [&](uint32_t bits) {
      const float value = from_f16(bits);
      const auto first = bits_as<uint32_t>(value) & 0xFFFF0000;
      return term == 0 ? first : bits_as<uint32_t>(value - bits_as<float>(first));
    };
    LanePairs wide;
    HEADRACE_UNROLLED
    for (uint32_t i = 0; i < kLanePairs; ++i) {
      const uint32_t pair = share.pairs[i / 4].at[i % 4];
      wide.at[i] = permute(term_of(pair & 0xFFFF), term_of(pair >> 16), 0x7632);
    }
    return wide;
  }
};

// The quantised atoms have a bf16 scale for each kGroup columns of a row. Their codes widen without a
// conversion: they are moved to the low end of a bf16's exponent, and a product with a power of two does the
// rest, subnormals included. A weight is its code's value times the scale, which widen() rounds to bf16.

struct Fp8Atom {
  static constexpr Encoding kEncoding = Encoding::kFp8;
  static constexpr uint32_t kTerms = 1, kGroup = kAtomCols;
  using Code = E4m3;

  Words<4> codes[kAtomLanes];
  uint16_t scales[kAtomRows];  // times 2 to the Code::kShortfall

  struct Share {
    Words<4> codes;
    uint32_t scale;
  };

  HEADRACE_PORTABLE Share share(uint32_t lane) const { return {codes[lane], scales[lane / 4]}; }

  HEADRACE_PORTABLE static LanePairs widen(const Share& share, uint32_t /*term*/) {
    LanePairs pairs;
    HEADRACE_UNROLLED
    for (uint32_t i = 0; i < kLanePairs; ++i) {
      const uint32_t sign_extended = permute(share.codes.at[i / 2], 0, i % 2 == 0 ? 0x9180 : 0xB3A2);
      pairs.at[i] = pair_product(sign_extended << 4 & 0x87F087F0, repeat_half(share.scale, false));
    }
    return pairs;
  }
};

/// A code's value is itself less its group's zero point.
template <Encoding kIs, uint32_t kGroupCols>
struct Int4AtomOf {
  static constexpr Encoding kEncoding = kIs;
  static constexpr uint32_t kTerms = 1, kGroup = kGroupCols, kGroups = kAtomCols / kGroup;
  /// The least subnormal times the largest power of two, by which a nibble falls short of its value.
  static constexpr float kUnit = 0x1p-6F;

  /// Nibble i of each half of a word belongs to the word's pair i.
  Words<2> codes[kAtomLanes];
  /// Two bf16: the scale over kUnit, and minus the zero point times kUnit.
  Words<kGroups> groups[kAtomRows];

  struct Share {
    Words<2> codes;
    Words<kGroups> groups;
  };

  HEADRACE_PORTABLE Share share(uint32_t lane) const { return {codes[lane], groups[lane / 4]}; }

  /// The codes' values times kUnit, which are exact.
  HEADRACE_PORTABLE static LanePairs unscaled(const Share& share) {
    LanePairs pairs;
    HEADRACE_UNROLLED
    for (uint32_t i = 0; i < kLanePairs; ++i) {
      const uint32_t shift = i % 2 * 4,
                     nibbles = share.codes.at[i / 4] >> (i / 2 % 2 * 8) & 0x000F000FU << shift;
      pairs.at[i] = pair_fma(nibbles, pair_of_power(127 - shift), repeat_half(group_of(share, i), true));
    }
    return pairs;
  }

  /// What those of a group are multiplied by.
  HEADRACE_PORTABLE static float scale(const Share& share, uint32_t group) {
    return from_bf16(share.groups.at[group]);
  }

  HEADRACE_PORTABLE static LanePairs widen(const Share& share, uint32_t /*term*/) {
    LanePairs pairs = unscaled(share);
    HEADRACE_UNROLLED
    for (uint32_t i = 0; i < kLanePairs; ++i)
      pairs.at[i] = pair_product(pairs.at[i], repeat_half(group_of(share, i), false));
    return pairs;
  }

 private:
  HEADRACE_PORTABLE static uint32_t group_of(const Share& share, uint32_t pair) {
    return share.groups.at[pair * kGroups / kLanePairs];
  }
};

template <Encoding kIs, uint32_t kGroupCols>
struct Fp4AtomOf {
  static constexpr Encoding kEncoding = kIs;
  static constexpr uint32_t kTerms = 1, kGroup = kGroupCols, kGroups = kAtomCols / kGroup;
  using Code = E2m1;

  /// The scales are stored times 2 to this power, since they could overflow with all of Code::kShortfall.
  static constexpr uint32_t kScalePower = 120;
  static constexpr uint32_t kCodeBits = 0x81C081C0;  // where two bf16 have the bits of their codes

  /// Each half of a word has a code of each of four pairs.
  Words<2> codes[kAtomLanes];
  Words<kGroups / 2> scales[kAtomRows];

  /// Which bit of its half holds a bit of a pair's code.
  HEADRACE_PORTABLE static constexpr uint32_t place_of(uint32_t pair, uint32_t bit) {
    return 0xBAED'9210'C543'F876 >> (16 * pair + 4 * bit) & 0xF;
  }

  /// `(word >> shift & mask) * factor` has a pair's codes in its kCodeBits. Three of the pairs only move
  /// left. The last has the bits that those leave, and its factor makes three copies that do not overlap.
  struct Move {
    uint32_t shift, mask, factor;
  };
  HEADRACE_PORTABLE static constexpr Move move_of(uint32_t pair) {
    return pair < 3 ? Move{0, ~0U, 1U << 3 * pair} : Move{7, 0x00D800D8, 0x821};
  }

  struct Share {
    Words<2> codes;
    Words<kGroups / 2> scales;
  };

  HEADRACE_PORTABLE Share share(uint32_t lane) const { return {codes[lane], scales[lane / 4]}; }

  /// The weights over scale(), which take one product less than the weights.
  HEADRACE_PORTABLE static LanePairs unscaled(const Share& share) {
    LanePairs pairs;
    HEADRACE_UNROLLED
    for (uint32_t i = 0; i < kLanePairs; ++i)
      pairs.at[i] = pair_product(bits_at(share, i), scale_at(share, i));
    return pairs;
  }

  HEADRACE_PORTABLE static float scale(const Share& /*share*/, uint32_t /*group*/) { return 1 << kRest; }

  HEADRACE_PORTABLE static LanePairs widen(const Share& share, uint32_t /*term*/) {
    LanePairs pairs;
    HEADRACE_UNROLLED
    for (uint32_t i = 0; i < kLanePairs; ++i)
      pairs.at[i] = pair_product(pair_product(bits_at(share, i), pair_of_power(kRest)), scale_at(share, i));
    return pairs;
  }

 private:
  static constexpr uint32_t kRest = Code::kShortfall - kScalePower;

  HEADRACE_PORTABLE static uint32_t bits_at(const Share& share, uint32_t pair) {
    const Move move = move_of(pair % 4);
    return (share.codes.at[pair / 4] >> move.shift & move.mask) * move.factor & kCodeBits;
  }

  HEADRACE_PORTABLE static uint32_t scale_at(const Share& share, uint32_t pair) {
    const uint32_t group = pair * kGroups / kLanePairs;
    return repeat_half(share.scales.at[group / 2], group % 2 != 0);
  }
};

using Int4Atom = Int4AtomOf<Encoding::kInt4, 64>;
using Int4G32Atom = Int4AtomOf<Encoding::kInt4G32, 32>;
using Mxfp4Atom = Fp4AtomOf<Encoding::kMxfp4, 32>;
using Nvfp4Atom = Fp4AtomOf<Encoding::kNvfp4, 16>;

template <class Atom>
constexpr bool kHasEscapes = requires(Atom atom) { atom.escapes; };

template <class T>
struct Tag {
  using Type = T;
};

template <class... Atoms>
struct AtomList {
  static_assert(((sizeof(Atoms) == atom_bytes(Atoms::kEncoding)) && ...));

  /// Calls `act(Tag<Atom>())` with the encoding's atom, and says whether the list has one.
  template <class Act>
  HEADRACE_PORTABLE static bool visit([[maybe_unused]] Encoding encoding, [[maybe_unused]] Act act) {
    return ((encoding == Atoms::kEncoding && (act(Tag<Atoms>()), true)) || ...);
  }
};

using AllAtoms = AtomList<Bf12Atom, Fp8Atom, Int4Atom, Int4G32Atom, Mxfp4Atom, Nvfp4Atom, F16Atom>;

}  // namespace headrace::formats
