// The registry of operators: the rows of the opcode table that are not known when it is compiled. Their µops
// are `apply` and `store.via`, whose words name one by its own opcode.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/operator.h"
#include "isa/meaning.h"
#include "isa/uop.h"

namespace headrace {

/// The rows or the columns of a piece, as a word holds them. No arena has room for more rows.
constexpr uint32_t kLargestPiece = UINT16_MAX;

/// The bytes of an operator's struct.
using Parameters = std::array<std::byte, 4 * op::kWords>;

/// An operator without its type. describe.h makes one.
struct OperatorInfo {
  struct Member {
    std::string_view name;
    uint32_t offset = 0, bytes = 0;
    bool is_real = false;
  };

  std::string_view name;
  uint8_t opcode = 0;
  std::vector<std::string_view> inputs;
  std::vector<Member> members;
  Parameters defaults{};

  Shape (*infer)(Parameters&, op::Shapes, DType result) = nullptr;
  op::Tilings (*tilings)(const Parameters&) = nullptr;
  op::Footprint (*footprint)(const Parameters&, Region piece) = nullptr;
  void (*reference)(const Parameters&, op::Matrices, Matrix out) = nullptr;
  void (*take)(const Parameters&, op::Cpu&, const op::CpuTile&) = nullptr;
  void (*run)(const Parameters&, op::Cpu&) = nullptr;
  bool (*store)(const Parameters&, op::Store&) = nullptr;

  bool is_built_in() const { return opcode < op::kFirstOpcode; }
  bool is_store() const { return store != nullptr; }
};

/// Operators that were built together.
struct OperatorLibrary {
  std::string name;
  std::vector<OperatorInfo> operators;
  /// The wide interpreter with their GPU handlers, if they were built for the GPU.
  const void* (*kernel)(bool traced) = nullptr;
  bool (*has_gpu_handler)(uint8_t opcode) = nullptr;
};

/// In ops/general.
OperatorLibrary built_in_operators();

/// Adds all of them for good, or else none and throws InputError. Any thread may call it at any time.
void register_operators(OperatorLibrary library);

/// Null if there is none such.
const OperatorInfo* find_operator(uint8_t opcode);
const OperatorInfo* find_operator(std::string_view name);

/// These throw InputError if there is none such.
const OperatorInfo& operator_named(std::string_view name);
const OperatorInfo& operator_of(const Uop& uop);

const OperatorLibrary& library_of(const OperatorInfo& info);

/// The name of a µop's operator, or else its mnemonic.
std::string_view mnemonic_of(const Uop& uop);

/// An operator with values for its fields.
struct Instance {
  const OperatorInfo* info = nullptr;
  Parameters parameters{};

  /// From a word.
  static Instance of(const Uop& uop);
  /// With these fields, and the others zero. Throws InputError for one that it lacks or that cannot hold its
  /// value.
  static Instance of(const OperatorInfo& info, const Attributes& attributes);

  uint32_t bits(const OperatorInfo::Member& member) const;
  double value(const OperatorInfo::Member& member) const;
  /// The fields that are not zero.
  Attributes attributes() const;

  /// Sets the fields that the inputs decide, and returns the result's shape. Throws InputError if the
  /// operator does not take these inputs.
  Shape infer(op::Shapes inputs, DType result);

  op::Tilings tilings() const;
  /// Throws InputError if the footprint is outside the inputs, or breaks the rules of op::Need.
  op::Footprint footprint(const Region& piece, op::Shapes inputs) const;
  /// That of an `apply`, whose inputs might be of any size.
  static op::Footprint footprint_of(const Uop& uop);

  /// The word for a piece. A streamed input's place has only its type.
  OperatorFields word(const Region& piece, Place out, std::span<const Place> inputs, Place scratch) const;
};

/// Fields that the caller gives, and defaults for the rest. Throws InputError if the inputs decide otherwise.
std::pair<Instance, Shape> instantiate(std::string_view name, op::Shapes inputs, const Attributes& given,
                                       DType result);

/// The least region around `piece` that a tiling allows, in a result of this shape.
Region widened(const Region& piece, const op::Tiling& tiling, const Shape& shape);

}  // namespace headrace
