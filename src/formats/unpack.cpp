#include "formats/unpack.h"

#include <cstring>

namespace headrace::formats {
namespace {

void put(const LanePairs& pairs, uint32_t lane, uint16_t* row) {
  for (uint32_t i = 0; i < kLanePairs; ++i)
    std::memcpy(row + col_of(lane, 2 * i), &pairs.at[i], sizeof pairs.at[i]);
}

}  // namespace

uint32_t terms_of(Encoding encoding) {
  uint32_t terms = 1;
  AllAtoms::visit(encoding, [&]<class Atom>(Tag<Atom> /*tag*/) { terms = Atom::kTerms; });
  return terms;
}

void widen_atom(Encoding encoding, const std::byte* atom, uint32_t term, uint16_t* out, size_t stride) {
  AllAtoms::visit(encoding, [&]<class Atom>(Tag<Atom> /*tag*/) {
    for (uint32_t lane = 0; lane < kAtomLanes; ++lane)
      put(pairs_of(*reinterpret_cast<const Atom*>(atom), lane, term), lane, out + lane / 4 * stride);
  });
}

void unpack_atom(Encoding encoding, const std::byte* atom, float* out, size_t stride) {
  uint16_t bits[kAtomRows][kAtomCols];
  for (uint32_t term = 0; term < terms_of(encoding); ++term) {
    widen_atom(encoding, atom, term, &bits[0][0], kAtomCols);
    for (uint32_t row = 0; row < kAtomRows; ++row) {
      float* const to = out + row * stride;
      for (uint32_t col = 0; col < kAtomCols; ++col)
        to[col] = term == 0 ? from_bf16(bits[row][col]) : to[col] + from_bf16(bits[row][col]);
    }
  }
}

void widen_row(Encoding encoding, const std::byte* first, uint32_t row, uint32_t cols, uint16_t* out) {
  AllAtoms::visit(encoding, [&]<class Atom>(Tag<Atom> /*tag*/) {
    for (uint32_t col = 0; col < cols; col += kAtomCols) {
      for (uint32_t lane = 4 * row; lane < 4 * row + 4; ++lane)
        put(rounded_pairs(reinterpret_cast<const Atom*>(first)[col / kAtomCols], lane), lane, out + col);
    }
  });
}

}  // namespace headrace::formats
