// The weights of a packed tensor, by the code with which a GPU widens them. It is the slow reference.
#pragma once

#include <cstddef>

#include "formats/atoms.h"

namespace headrace::formats {

/// Writes an atom's kAtomRows rows, `stride` floats apart.
inline void unpack_atom(Encoding encoding, const std::byte* bytes, float* out, size_t stride) {
  AllAtoms::visit(encoding, [&]<class Atom>(Tag<Atom> /*tag*/) {
    const auto& atom = *reinterpret_cast<const Atom*>(bytes);
    for (uint32_t lane = 0; lane < kAtomLanes; ++lane) {
      for (uint32_t term = 0; term < Atom::kTerms; ++term) {
        Pairs pairs = Atom::widen(atom.share(lane), term);
        if constexpr (requires { atom.escapes; }) {
          for (uint64_t left = atom.escapes; left != 0; left >>= 16) Atom::patch(left, lane, pairs);
        }
        for (uint32_t i = 0; i < 2 * kLanePairs; ++i) {
          float& weight = out[lane / 4 * stride + col_of(lane, i)];
          const float value = from_bf16(pairs.at[i / 2] >> i % 2 * 16);
          weight = term == 0 ? value : weight + value;
        }
      }
    }
  });
}

}  // namespace headrace::formats
