#include "ops/matvec/cpu_packed.h"

#include <algorithm>

#include "formats/unpack.h"
#include "ops/matvec/op.h"

namespace headrace::cpu {

void add_packed_dots(const WideRows& x, const Matrix& weights, uint32_t count, const Matrix& sums,
                     const std::byte* /*upcoming*/) {
  alignas(kLineBytes) uint16_t band[kAtomRows][ops::kMatvecTileCols];
  const Matrix rows{reinterpret_cast<std::byte*>(band), sizeof band[0]};
  for (uint32_t row = 0; row < count; row += kAtomRows) {
    for (uint32_t term = 0; term < formats::terms_of(weights.encoding); ++term) {
      for (uint32_t col = 0; col < x.cols; col += kAtomCols)
        formats::widen_atom(weights.encoding, weights.atom(row, col), term, &band[0][col],
                            ops::kMatvecTileCols);
      add_dots(x, rows, std::min(kAtomRows, count - row), sums.from(0, row), nullptr);
    }
  }
}

}  // namespace headrace::cpu
