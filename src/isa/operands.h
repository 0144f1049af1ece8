// Which parts of the arena a µop reads and writes, and what else follows from its fields.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "isa/registry.h"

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

/// What an operator says of one of its µops. The methods take the µop's own members, whose names they find by
/// their addresses, and throw InputError.
class Signature {
 public:
  using Types = std::initializer_list<DType>;
  static constexpr Types kReal{DType::kBf16, DType::kF32};

  /// Asks the operator of a compute µop.
  explicit Signature(const Uop& uop);

  /// The field must be a multiple of `step`, from `step` to `most`.
  void size(const uint32_t& field, uint32_t most, uint32_t step = 1) const;
  /// Likewise, or zero.
  void offset(const uint32_t& field, uint32_t most, uint32_t step = 1) const;

  /// `out` comes first, and the places that it reads in the order of the node's inputs.
  void writes(const Place& field, Types types, uint32_t rows, uint32_t cols);
  void reads(const Place& field, Types types, uint32_t rows, uint32_t cols);
  void scratch(const Place& field, uint32_t bytes);
  /// For a result and a first operand of one shape.
  void maps(const Place& out, const Place& in, const uint32_t& rows, const uint32_t& cols,
            Types types = kReal);

  std::vector<Operand> operands;
  bool takes_tiles;  // at first, whether the operator ever does

  // For the cost model: the rows that it works on for each tile, and whether its tiles take a slower path.
  uint32_t rows_per_tile = 0;
  bool has_slow_tiles = false;
  double tile_share = 1;  // what one of its tiles counts for, on average

  /// Set if these fields rule out a core with two streams. It completes "with two streams, the µop ...".
  std::string_view needs_both_units;

 private:
  void add(const Place& field, Types types, uint32_t rows, uint32_t cols, Access access);
  std::string_view key_of(const void* field) const;

  const Uop& uop_;
  const OpcodeInfo& info_;
};

/// The places of any µop. Throws InputError if a compute µop has fields that its handlers do not take.
std::vector<Operand> operands_of(const Uop& uop);

/// Whether a µop of this kind can take tiles. The vector stream of a split core runs none of those.
inline bool is_matrix_work(const Uop& uop) { return info_of(uop).takes != nullptr; }

DType result_type(const Uop& uop);

/// The ids of the tensors that a store operator's µop has as links. Other µops have none.
std::vector<uint16_t> links_of(const Uop& uop);

/// For each tensor of a valid program, whether it is such a link.
std::vector<bool> linked_tensors(const Program& program);

}  // namespace headrace
