#pragma once

#include <cstdint>
#include <set>
#include <utility>

#include "isa/program.h"

namespace headrace {

/// Whether nodes of this name are computed by indexed loads and stores, and so have no operator.
bool is_data_movement(std::string_view name);

void validate_precondition(const Program& program, const Precondition& precondition);

/// Takes a program's nodes in order. It leaves each operator's inputs, shapes and attributes to the
/// checker, which finds no µop that can compute a misshapen node.
class NodeValidator {
 public:
  explicit NodeValidator(const Program& program) : program_(program) {}

  void validate(uint32_t number);

 private:
  void check_operator(const NodeDecl& node, uint32_t number);
  void check_sink(const NodeDecl& node, uint16_t id, bool next);

  const Program& program_;
  std::set<std::pair<uint16_t, uint32_t>> updated_;  // tensor and plane
  std::set<uint16_t> sinks_;
};

}  // namespace headrace
