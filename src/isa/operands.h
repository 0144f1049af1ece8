// Which parts of the arena a µop reads and writes.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "isa/uop.h"

namespace headrace {

enum class Access : uint8_t { kRead, kWrite, kScratch };

/// A place, with the shape that a µop gives it.
struct Operand {
  std::string_view name;  // as in the text form
  Place place{};
  uint32_t rows = 0, cols = 0;
  Access access = Access::kRead;

  /// In whole granules, since a row owns its last one.
  uint64_t row_bytes() const {
    return round_up<uint64_t>(uint64_t{cols} * bytes_of(place.dtype()), kGranuleBytes);
  }
  /// The first byte of the arena past the last row.
  uint64_t end() const { return place.offset() + uint64_t{rows - 1} * place.pitch() + row_bytes(); }
};

/// The places of any µop. Throws InputError if a compute µop has a shape or an element type that its
/// handlers do not take.
std::vector<Operand> operands_of(const Uop& uop);

/// Whether a compute µop's handler may take tiles from its queue.
bool takes_tiles(const Uop& uop);

/// Whether a µop of this kind can take tiles. The vector stream of a split core runs none of those.
bool is_matrix_work(const Uop& uop);

/// Whether a compute µop's result leaves as tiles, for a store.tiles.
inline bool gives_tiles(Opcode opcode) {
  return opcode == Opcode::kMatmul || opcode == Opcode::kAttentionRows;
}

DType result_type(const Uop& uop);

}  // namespace headrace
