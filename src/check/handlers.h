// All that the checker knows of any one compute µop, beyond the places that isa/operands.h gives it.
#pragma once

#include "check/fit.h"
#include "check/tiles.h"

namespace headrace::check {

struct Handler {
  Opcode opcode;
  /// Which region of a node the µop computes, and what it needs for that.
  void (*computes)(Fit&);
  /// The tiles that it takes, in order.
  void (*takes)(Taker&) = nullptr;
  /// It reads each element before it writes the like one, so `out` may be the very place of an operand
  /// of its own shape.
  bool works_in_place = false;
};

/// For a compute µop or a store.via, or for `load`, which with an index is the operator `gather`.
const Handler& handler_of(Opcode opcode);

/// What every element of a computed node is below, and not negative, if its operator promises that.
std::optional<uint64_t> limit_of(const Program& program, uint32_t node);

}  // namespace headrace::check
