// The opcode table's `fields` column, resolved to positions in the µop word. The printer, the parser and
// the validator all walk these lists, so that none of them needs to hear of a new opcode.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "isa/program.h"

namespace headrace {

/// How a field is written.
enum class Syntax : uint8_t {
  kNumber,      // rows=16
  kFlag,        // send; also recv=2
  kFloat,       // eps=1e-05
  kType,        // out=f32
  kRegister,    // first=r3
  kPlace,       // out=bf16@256/128
  kDependency,  // wait=name
  kIndex,       // index=table[2]
  kRegion,      // tensor[2*r1+1, r2+0:8, 0:64]
  kOperand,     // r2+3
  kCompare,     // <=
  kElement,     // table[r1+3, 0]
  kOperator,    // layer_norm
  kTensor,      // inbox=name
};

struct Field {
  std::string_view key;
  Syntax syntax = Syntax::kNumber;
  uint32_t offset = 0, bytes = 0;  // of its first member, in the word
  uint64_t mask = 0;               // a bit for each byte of the word that it covers

  uint32_t get(const Uop& uop) const;
  void set(Uop& uop, uint32_t value) const;
};

/// An opcode's fields in the order of the text form, with those that steer the queues last.
std::span<const Field> fields_of(Opcode opcode);

/// Likewise, with those of the µop's operator if it has one that is registered.
std::span<const Field> fields_of(const Uop& uop);

struct OperatorInfo;

/// The fields of an operator's µops, and where in their words its struct lies.
std::vector<Field> fields_for(const OperatorInfo& info);
uint32_t parameters_offset(const OperatorInfo& info);

/// A µop with every field at its default.
Uop blank_uop(Opcode opcode);

/// `uop` with the defaults restored in all that its opcode's fields do not cover, jumps included.
Uop used_part(const Uop& uop);

/// Whether the text may leave a field of this µop out. A place that is in use has no natural default.
bool is_optional(const Field& field, const Uop& uop);

/// Whether a memory or compute µop has the field first, and without its key.
inline bool is_bare(const Field& field) {
  return field.syntax == Syntax::kOperator || field.syntax == Syntax::kRegion;
}

/// A number in a program's header.
struct Setting {
  std::string_view name;
  uint32_t Program::* member;
};

inline constexpr std::array kSettings{
    Setting{"slots", &Program::slots},
    Setting{"slot_bytes", &Program::slot_bytes},
    Setting{"arena_bytes", &Program::arena_bytes},
    Setting{"in_flight_bytes", &Program::in_flight_bytes},
    Setting{"prefetch_bytes", &Program::prefetch_bytes},
    Setting{"streams", &Program::streams},
    Setting{"cluster", &Program::cluster},
};

/// The words for Role and Compare, in the order of their enumerators.
inline constexpr std::array<std::string_view, 4> kRoleNames{"input", "output", "scratch", "handoff"};
inline constexpr std::array<std::string_view, 6> kCompareNames{"==", "!=", "<", "<=", ">", ">="};

/// Names match [A-Za-z_][A-Za-z0-9_.]*, whatever the locale.
constexpr bool starts_name(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }
constexpr bool continues_name(char c) { return starts_name(c) || (c >= '0' && c <= '9') || c == '.'; }

}  // namespace headrace
