#include "formats/unpack.h"

#include <cstring>

namespace headrace::formats {
namespace {

void put(const LanePairs& pairs, uint32_t lane, uint16_t* row) {
  for (uint32_t i = 0; i < kLanePairs; ++i)
    std::memcpy(row + col_of(lane, 2 * i), &pairs.at[i], sizeof pairs.at[i]);
}

}  // namespace

void unpack_atom(Encoding encoding, const std::byte* atom, float* out, size_t stride) {
  AllAtoms::visit(encoding, [&]<class Atom>(Tag<Atom> /*tag*/) {
    for (uint32_t lane = 0; lane < kAtomLanes; ++lane) {
      for (uint32_t term = 0; term < Atom::kTerms; ++term) {
        const LanePairs pairs = pairs_of(*reinterpret_cast<const Atom*>(atom), lane, term);
        for (uint32_t weight = 0; weight < 2 * kLanePairs; ++weight) {
          const float value = from_bf16(pairs.at[weight / 2] >> weight % 2 * 16);
          float& to = out[lane / 4 * stride + col_of(lane, weight)];
          to = term == 0 ? value : to + value;
        }
      }
    }
  });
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
