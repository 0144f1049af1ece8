// The weights of a packed tensor, an atom at a time.
#pragma once

#include <cstddef>

#include "formats/atoms.h"

namespace headrace::formats {

/// One term of a lane's weights. It has no loop that depends on the data, so the lanes may be of any atoms.
template <class Atom>
HEADRACE_PORTABLE LanePairs pairs_of(const Atom& atom, uint32_t lane, uint32_t term) {
  const typename Atom::Share share = atom.share(lane);
  if constexpr (kHasEscapes<Atom>) {
    Words<4> high_bytes = Atom::high_bytes(share);
    for (uint32_t i = 0; i < Atom::kEscapes; ++i) Atom::patch(share.escapes >> 16 * i, lane, high_bytes);
    return Atom::joined(share, high_bytes);
  } else {
    return Atom::widen(share, term);
  }
}

/// The sum of the terms, rounded to bf16.
template <class Atom>
HEADRACE_PORTABLE LanePairs rounded_pairs(const Atom& atom, uint32_t lane) {
  LanePairs pairs = pairs_of(atom, lane, 0);
  if constexpr (Atom::kTerms == 2) {
    const LanePairs rest = pairs_of(atom, lane, 1);
    for (uint32_t i = 0; i < kLanePairs; ++i)
      pairs.at[i] = pair_fma(rest.at[i], pair_of_power(0), pairs.at[i]);
  }
  return pairs;
}

/// An atom's kAtomRows rows, `stride` elements apart. It is the reference for ops/cpu_weights.h.
void unpack_atom(Encoding encoding, const std::byte* atom, float* out, size_t stride);

/// One row of the atoms from `first` on, rounded to bf16.
void widen_row(Encoding encoding, const std::byte* first, uint32_t row, uint32_t cols, uint16_t* out);

}  // namespace headrace::formats
