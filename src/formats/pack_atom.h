// How each kind of atom is made from a source. Both back ends run this code as weights load.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <new>

#include "formats/atoms.h"
#include "formats/pack.h"

namespace headrace::formats {
namespace detail {

/// The part of a source that one atom holds. It is padded with zeros.
class Piece {
 public:
  HEADRACE_PORTABLE Piece(const Source& from, uint32_t row, uint32_t col)
      : source(from), first_row_(row), first_col_(col) {}

  HEADRACE_PORTABLE uint32_t cols_in(uint32_t row) const {
    if (first_row_ + row >= source.rows) return 0;
    return source.cols - first_col_ < kAtomCols ? source.cols - first_col_ : kAtomCols;
  }

  /// Sets out[i] to read(stored row, column) for each column of a row.
  template <class T, class Read>
  HEADRACE_PORTABLE void read_row(uint32_t row, T (&out)[kAtomCols], Read read) const {
    const uint32_t cols = cols_in(row), stored = source.stored_row(first_row_ + row);
    for (uint32_t i = 0; i < cols; ++i) out[i] = read(stored, stored_col(i));
    for (uint32_t i = cols; i < kAtomCols; ++i) out[i] = 0;
  }

  HEADRACE_PORTABLE void read_weights(uint32_t row, float (&out)[kAtomCols]) const {
    if (is_stored_as(Number::kBf16))
      return read_row(row, out, [&](uint32_t r, uint32_t c) { return from_bf16(plain_bits(r, c)); });
    read_row(row, out, [&](uint32_t r, uint32_t c) { return source.weight(r, c); });
  }

  HEADRACE_PORTABLE void read_bf16(uint32_t row, uint16_t (&out)[kAtomCols]) {
    if (is_stored_as(Number::kBf16))
      return read_row(row, out, [&](uint32_t r, uint32_t c) { return plain_bits(r, c); });
    float weights[kAtomCols];
    read_weights(row, weights);
    bool is_rounded = false;
    for (uint32_t i = 0; i < kAtomCols; ++i) {
      out[i] = to_bf16(weights[i]);
      is_rounded |= (bits_as<uint32_t>(weights[i]) & 0xFFFF) != 0;
    }
    if (is_rounded && is_stored_as(Number::kF16)) flaws |= kNotBf16;
  }

  /// The scale and the zero point of a quantised source, at a column of the atom.
  HEADRACE_PORTABLE void read_group(uint32_t row, uint32_t col, float& scale, uint32_t& zero) const {
    const bool is_there = col < cols_in(row);
    const uint32_t stored = source.stored_row(first_row_ + row);
    scale = is_there ? source.scale(stored, stored_col(col)) : 0;
    zero = is_there ? source.zero(stored, stored_col(col)) : 0;
  }

  HEADRACE_PORTABLE bool is_stored_as(Number type) const {
    return source.values.data != nullptr && source.values.type == type && !source.is_quantised();
  }

  const Source& source;
  uint32_t flaws = 0;

 private:
  HEADRACE_PORTABLE uint32_t stored_col(uint32_t col) const { return source.first_col + first_col_ + col; }

  HEADRACE_PORTABLE uint16_t plain_bits(uint32_t row, uint32_t col) const {
    return reinterpret_cast<const uint16_t*>(
        source.values.data)[size_t{row} * source.values.row_stride + size_t{col} * source.values.col_stride];
  }

  uint32_t first_row_, first_col_;
};

/// Calls `act(lane, weight, column)` for each weight of a row.
template <class Act>
HEADRACE_PORTABLE void for_each_weight(uint32_t row, Act act) {
  HEADRACE_UNROLLED
  for (uint32_t i = 0; i < kAtomCols; ++i) act(4 * row + i / 16, i % 16, col_of(i / 16, i % 16));
}

HEADRACE_PORTABLE uint32_t high_of(uint16_t bits) { return bits >> 8 & 0x7F; }

/// The base whose window holds the most of a row's weights. That nearly always ends with the largest.
HEADRACE_PORTABLE uint32_t best_base(const uint16_t (&bits)[kAtomCols], uint32_t cols) {
  const auto base_under = [](uint32_t high) {
    return high < Bf12Atom::kWindow ? 0 : high + 1 - Bf12Atom::kWindow;
  };
  const auto count_outside = [&](uint32_t base) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < cols; ++i) count += high_of(bits[i]) - base >= Bf12Atom::kWindow ? 1 : 0;
    return count;
  };
  uint32_t largest = 0;
  for (const uint16_t weight : bits) largest = high_of(weight) > largest ? high_of(weight) : largest;
  uint32_t best = base_under(largest), fewest = count_outside(best);
  for (uint32_t i = 0; fewest > 1 && i < cols; ++i) {
    const uint32_t base = base_under(high_of(bits[i])), count = count_outside(base);
    if (count < fewest) best = base, fewest = count;
  }
  return best;
}

HEADRACE_PORTABLE void pack(Piece& piece, Bf12Atom& atom) {
  uint32_t escapes = 0;
  for (uint32_t row = 0; row < kAtomRows; ++row) {
    uint16_t bits[kAtomCols];
    piece.read_bf16(row, bits);
    const uint32_t cols = piece.cols_in(row), base = best_base(bits, cols);
    atom.base[row] = base;
    for_each_weight(row, [&](uint32_t lane, uint32_t weight, uint32_t col) {
      uint32_t step = high_of(bits[col]) - base;
      if (step >= Bf12Atom::kWindow) {
        // Padding widens to a finite number, which is all that a product needs of it.
        const uint64_t escape = (lane * 16 + weight) << 7 | (high_of(bits[col]) ^ base);
        if (col < cols && escapes++ < Bf12Atom::kEscapes) atom.escapes = atom.escapes << 16 | escape;
        step = 0;
      }
      const uint32_t shift = weight % 4 * 8, stored = ((bits[col] >> 8 & 0x80) | step) << shift;
      atom.low[lane].at[weight / 4] |= (bits[col] & 0xFFU) << shift;
      atom.high[lane].at[weight / 8] |= weight / 4 % 2 == 0 ? stored : stored >> 4 | stored << 28;
    });
  }
  if (escapes > Bf12Atom::kEscapes) piece.flaws |= kTooManyEscapes;
}

/// Any other source than float16 is rounded.
HEADRACE_PORTABLE void pack(Piece& piece, F16Atom& atom) {
  const Source& source = piece.source;
  for (uint32_t row = 0; row < kAtomRows; ++row) {
    uint32_t bits[kAtomCols];
    piece.read_row(row, bits, [&](uint32_t r, uint32_t c) {
      return piece.is_stored_as(Number::kF16) ? source.values.bits_at(r, c)
                                              : Minifloat<5, 10, 0x7BFF>::code(source.weight(r, c));
    });
    for_each_weight(row, [&](uint32_t lane, uint32_t weight, uint32_t col) {
      atom.pairs[weight / 8][lane].at[weight / 2 % 4] |= bits[col] << weight % 2 * 16;
    });
  }
}

/// One row of a quantised atom.
template <class Atom>
struct QuantisedRow {
  static constexpr uint32_t kGroups = kAtomCols / Atom::kGroup;

  uint32_t codes[kAtomCols];
  float scales[kGroups];
  uint32_t zeros[kGroups];

  /// Takes a quantised source's codes as they are, and quantises any other.
  HEADRACE_PORTABLE QuantisedRow(Piece& piece, uint32_t row) {
    if (piece.source.is_quantised()) {
      piece.read_row(row, codes, [&](uint32_t r, uint32_t c) { return piece.source.values.bits_at(r, c); });
      for (uint32_t group = 0; group < kGroups; ++group)
        piece.read_group(row, group * Atom::kGroup, scales[group], zeros[group]);
    } else {
      float weights[kAtomCols];
      piece.read_weights(row, weights);
      for (uint32_t group = 0; group < kGroups; ++group) quantise(&weights[group * Atom::kGroup], group);
    }
    for (const float scale : scales) {
      if (!(fabsf(scale) <= kLargestScale)) piece.flaws |= kOutOfRange;
    }
  }

 private:
  /// Rounds to nearest, on a grid that spans the group's weights and zero. A NaN makes the scale NaN.
  HEADRACE_PORTABLE void quantise(const float* weights, uint32_t group) {
    uint32_t* const out = &codes[group * Atom::kGroup];
    float least = 0, most = 0;
    bool has_nan = false;
    for (uint32_t i = 0; i < Atom::kGroup; ++i) {
      least = weights[i] < least ? weights[i] : least;
      most = weights[i] > most ? weights[i] : most;
      has_nan |= std::isnan(weights[i]);
    }
    const auto set_scale = [&](float scale) {
      scales[group] = has_nan ? NAN : from_bf16(to_bf16(scale));
      return scales[group] > 0x1p-126F ? 1 / scales[group] : 0;
    };
    if constexpr (requires { typename Atom::Code; }) {
      const float inverse = set_scale((most > -least ? most : -least) / Atom::Code::largest());
      for (uint32_t i = 0; i < Atom::kGroup; ++i) out[i] = Atom::Code::code(weights[i] * inverse);
    } else {
      const auto nibble = [](float value) {
        const float positive = value > 0 ? value : 0;
        // NOLINTNEXTLINE(bugprone-incorrect-roundings): it is not negative, and lround() is a call on the CPU
        return static_cast<uint32_t>((positive > 15 ? 15 : positive) + 0.5F);
      };
      const float inverse = set_scale((most - least) / 15);
      zeros[group] = nibble(-least * inverse);
      const auto zero = static_cast<float>(zeros[group]);
      for (uint32_t i = 0; i < Atom::kGroup; ++i) out[i] = nibble(weights[i] * inverse + zero);
    }
  }
};

HEADRACE_PORTABLE void pack(Piece& piece, Fp8Atom& atom) {
  for (uint32_t row = 0; row < kAtomRows; ++row) {
    const QuantisedRow<Fp8Atom> own(piece, row);
    atom.scales[row] = to_bf16(own.scales[0] * from_bf16(pair_of_power(E4m3::kShortfall) >> 16));
    for_each_weight(row, [&](uint32_t lane, uint32_t weight, uint32_t col) {
      atom.codes[lane].at[weight / 4] |= own.codes[col] << weight % 4 * 8;
      if (own.codes[col] % E4m3::kSign == E4m3::kSign - 1) piece.flaws |= kOutOfRange;  // NaN
    });
  }
}

template <Encoding kIs, uint32_t kGroup>
HEADRACE_PORTABLE void pack(Piece& piece, Int4AtomOf<kIs, kGroup>& atom) {
  using Atom = Int4AtomOf<kIs, kGroup>;
  for (uint32_t row = 0; row < kAtomRows; ++row) {
    const QuantisedRow<Atom> own(piece, row);
    for (uint32_t group = 0; group < Atom::kGroups; ++group) {
      const uint32_t offset = to_bf16(-Atom::kUnit * static_cast<float>(own.zeros[group]));
      atom.groups[row].at[group] = offset << 16 | to_bf16(own.scales[group] / Atom::kUnit);
    }
    for_each_weight(row, [&](uint32_t lane, uint32_t weight, uint32_t col) {
      atom.codes[lane].at[weight / 8] |= own.codes[col] << (weight / 2 % 4 * 4 + weight % 2 * 16);
    });
  }
}

template <Encoding kIs, uint32_t kGroup>
HEADRACE_PORTABLE void pack(Piece& piece, Fp4AtomOf<kIs, kGroup>& atom) {
  using Atom = Fp4AtomOf<kIs, kGroup>;
  for (uint32_t row = 0; row < kAtomRows; ++row) {
    const QuantisedRow<Atom> own(piece, row);
    for (uint32_t group = 0; group < Atom::kGroups; ++group) {
      const uint32_t scale = to_bf16(own.scales[group] * from_bf16(pair_of_power(Atom::kScalePower) >> 16));
      atom.scales[row].at[group / 2] |= scale << group % 2 * 16;
    }
    for_each_weight(row, [&](uint32_t lane, uint32_t weight, uint32_t col) {
      uint32_t half = 0;
      HEADRACE_UNROLLED
      for (uint32_t bit = 0; bit < 4; ++bit)
        half |= (own.codes[col] >> bit & 1) << Atom::place_of(weight / 2 % 4, bit);
      atom.codes[lane].at[weight / 8] |= half << weight % 2 * 16;
    });
  }
}

/// Row-major bf16, f32 or fp8. The tensor's padding is left alone.
HEADRACE_PORTABLE void copy_rows(Piece& piece, DType dtype, std::byte* first, uint32_t pitch) {
  for (uint32_t row = 0; row < kAtomRows && piece.cols_in(row) != 0; ++row) {
    const auto put = [&](const auto& values) {
      memcpy(first + size_t{row} * pitch, values, piece.cols_in(row) * sizeof values[0]);
    };
    if (dtype == DType::kBf16) {
      uint16_t bits[kAtomCols];
      piece.read_bf16(row, bits);
      put(bits);
      continue;
    }
    float weights[kAtomCols];
    piece.read_weights(row, weights);
    if (dtype == DType::kFp8) {
      uint8_t codes[kAtomCols];
      for (uint32_t col = 0; col < kAtomCols; ++col) codes[col] = to_fp8(weights[col]);
      put(codes);
    } else {
      put(weights);
    }
  }
}

}  // namespace detail

/// Returns the atom's flaws.
HEADRACE_PORTABLE uint32_t pack_atom(const Packing& packing, uint64_t number) {
  const auto row = static_cast<uint32_t>(number / packing.across * kAtomRows);
  const auto atom = static_cast<uint32_t>(number % packing.across);
  std::byte* const out = packing.first + uint64_t{row} * packing.pitch + size_t{atom} * packing.atom_bytes;
  detail::Piece piece(packing.source, row, atom * kAtomCols);
  if (!is_packed(packing.encoding)) detail::copy_rows(piece, packing.dtype, out, packing.pitch);
  AllAtoms::visit(packing.encoding,
                  [&](auto tag) { detail::pack(piece, *new (out) typename decltype(tag)::Type{}); });
  return piece.flaws;
}

}  // namespace headrace::formats
