// How a card can use the arrays that a program borrows. This needs no card.
#pragma once

#include <vector>

#include "isa/program.h"
#include "runtime/device.h"

namespace headrace {

/// The kernel moves whole granules or lines, and so would run past a row that ends within one. Such a
/// *ragged* tensor is staged: it has a padded buffer, and is copied to or from that in the launch's stream.
struct Loan {
  size_t tensor;
  uint32_t alignment;  // of the array's start and pitch, unless it is staged
  bool is_staged;
};

/// For each tensor that `bindings` does not name. Throws InputError if a ragged one is too large to be copied
/// unnoticed.
std::vector<Loan> plan_loans(const Program& program, const Bindings& bindings);

}  // namespace headrace
