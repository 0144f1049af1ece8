#include "formats/pack.h"

#include "formats/pack_atom.h"
#include "isa/require.h"

namespace headrace::formats {

Packing::Packing(const Source& from, const Layout& layout, std::byte* tensor, uint64_t row, uint32_t col)
    : source(from),
      encoding(layout.encoding),
      dtype(layout.dtype),
      first(tensor + row * layout.pitch() + layout.offset_of(col)),
      pitch(layout.pitch()),
      atom_bytes(layout.offset_of(kAtomCols)),
      across(ceil_div(source.cols, kAtomCols)),
      atoms(uint64_t{across} * ceil_div(source.rows, kAtomRows)) {
  require(dtype != DType::kI32, "an i32 tensor cannot be filled with floats");
  ensure(row + source.rows <= layout.total_rows() && col + source.cols <= layout.cols,
         "a source fits its tensor");
  ensure(!is_packed(encoding) || (row % kAtomRows == 0 && col % kAtomCols == 0), "a source starts an atom");
}

uint32_t pack_on_host(const Packing& packing, uint64_t first, uint64_t end) {
  uint32_t flaws = 0;
  for (uint64_t atom = first; atom < end; ++atom) flaws |= pack_atom(packing, atom);
  return flaws;
}

}  // namespace headrace::formats
