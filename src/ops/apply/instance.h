// Operators of the short form, from headrace/operator.h. This folder derives their signatures, checker rules
// and lowerings from their footprints.
#pragma once

#include <algorithm>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "isa/registry.h"
#include "ops/apply/word.h"

namespace headrace::ops {

/// The members of such an operator. Each takes the struct from a µop.
struct ShortForm {
  std::vector<std::string_view> inputs;
  Uop defaults;

  Shape (*infer)(Uop&, op::Shapes, DType result) = nullptr;
  op::Tilings (*tilings)(const Uop&) = nullptr;
  op::Widths (*results)(const Uop&) = nullptr;
  op::Footprint (*footprint)(const Uop&, Region piece) = nullptr;
  void (*reference)(const Uop&, op::Matrices, Matrix out) = nullptr;
  void (*take)(const Uop&, op::Cpu&, const op::CpuTile&) = nullptr;
  void (*run)(const Uop&, op::Cpu&) = nullptr;
};

/// Gives the operators of the short form their fields and these hooks, which readies them for the registry.
OperatorLibrary completed(OperatorLibrary library);

void applied_signature(const Uop& uop, Signature& s);
void applied_matches(const Uop& uop, check::Fit& f);
void applied_takes(const Uop& uop, check::Taker& t);
cpu::Task run_applied(const Uop& uop, cpu::Context& context);
Value add_applied(Call& call);

/// Such an operator, with values for the members of its struct.
struct Instance {
  Uop uop;

  /// With these members, and the others zero. Throws InputError for a wrong name or value.
  static Instance of(const OpcodeInfo& info, const Attributes& attributes);

  const OpcodeInfo& info() const { return info_of(uop); }
  const ShortForm& form() const { return *info().short_form; }

  /// Sets the members that the inputs decide, and returns the result's shape. Throws InputError if the
  /// operator does not take these inputs.
  Shape infer(op::Shapes inputs, DType result);

  /// `inferred` without the columns that replace an input.
  Shape node_shape(op::Shapes inputs, Shape inferred) const {
    if (info().updates) inferred.cols -= std::min(inferred.cols, inputs[*info().updates].cols);
    return inferred;
  }

  op::Tilings tilings() const;
  /// Throws InputError if the footprint is outside the inputs, or breaks the rules of op::Need.
  op::Footprint footprint(const Region& piece, op::Shapes inputs) const;
  /// That of the µop's own piece, for inputs of any size.
  op::Footprint footprint() const;

  /// The fields for a piece. A streamed input's place has only its type.
  Applied word(const Region& piece, Place out, std::span<const Place> inputs, Place scratch) const;
};

/// Members that the caller gives, and defaults for the rest. Throws InputError if the inputs decide
/// otherwise.
std::pair<Instance, Shape> instantiate(const OpcodeInfo& info, op::Shapes inputs, const Attributes& given,
                                       DType result);

/// The least region around `piece` that a tiling allows, in a result of this shape.
Region widened(const Region& piece, const op::Tiling& tiling, const Shape& shape);

}  // namespace headrace::ops
