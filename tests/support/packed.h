// Packed weights on the host, for tests that need to know what they widen to.
#pragma once

#include <cstring>
#include <vector>

#include "formats/pack.h"
#include "formats/unpack.h"

namespace headrace {

template <class T>
formats::Field field_of(const std::vector<T>& elements, formats::Number type, uint32_t row_stride) {
  return {.data = reinterpret_cast<const std::byte*>(elements.data()),
          .bytes = elements.size() * sizeof(T),
          .type = type,
          .row_stride = row_stride};
}

struct HostPacked {
  Layout layout;
  std::vector<formats::Words<4>> granules;
  uint32_t flaws = 0;

  HostPacked(const formats::Source& source, Encoding encoding)
      : layout{.encoding = encoding, .rows = source.rows, .cols = source.cols},
        granules(layout.bytes() / kGranuleBytes, {~0U, ~0U, ~0U, ~0U}) {
    const formats::Packing packing(source, layout, data(), 0, 0);
    flaws = formats::pack_on_host(packing, 0, packing.atoms);
  }

  std::byte* data() { return reinterpret_cast<std::byte*>(granules.data()); }

  /// Dense, without the padding.
  std::vector<float> weights() {
    std::vector<float> all(size_t{layout.rows} * layout.cols);
    float atom[kAtomRows][kAtomCols];
    for (uint32_t row = 0; row < layout.rows; row += kAtomRows) {
      for (uint32_t col = 0; col < layout.cols; col += kAtomCols) {
        formats::unpack_atom(layout.encoding, data() + size_t{row} * layout.pitch() + layout.offset_of(col),
                             &atom[0][0], kAtomCols);
        for (uint32_t i = 0; i < std::min(kAtomRows, layout.rows - row); ++i)
          std::memcpy(&all[size_t{row + i} * layout.cols + col], atom[i],
                      std::min(kAtomCols, layout.cols - col) * sizeof(float));
      }
    }
    return all;
  }
};

}  // namespace headrace
