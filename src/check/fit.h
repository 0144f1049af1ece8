// What an operator's matches() uses to say which part of a node its µop computes.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "check/step.h"
#include "isa/operator.h"

namespace headrace::check {

Shape shape_of(const Program& program, uint32_t node);

/// An attempt to see a µop as computing a region of one node. It keeps the first reason why not.
class Fit {
 public:
  /// `inputs` are what the µop has, which are pieces of the node's first inputs.
  Fit(Step& step, const Event& own, uint32_t node, std::span<const Piece> inputs);

  const Event& event;
  Tables& tables;
  uint32_t row, col;  // the corner of the result, which is that of input 0 unless the rule sets it

  // The node.

  Shape shape(uint32_t input) const;
  Shape result() const { return {node_.dtype, node_.rows, node_.cols}; }
  /// All of them, which the rule then answers for.
  const Attributes& attributes();
  uint32_t whole(std::string_view attribute);
  float real(std::string_view attribute);
  /// Of an input that is a table, from which the µop's registers should come.
  Term element(uint32_t input, uint32_t table_row, uint32_t table_col);

  // The µop.

  /// Of the tensor that a load reads.
  const Layout& loaded() const { return step_.tensor_of(event).layout; }
  Piece has(uint32_t input) const { return input < inputs_.size() ? inputs_[input] : Piece{}; }
  Term term(Register field) const { return (*event.registers)[field]; }
  /// The µop must have the input from this element on.
  void needs(uint32_t input, uint32_t from_row, uint32_t from_col);
  /// Likewise from the result's own corner.
  void needs(uint32_t input) { needs(input, row, col); }
  /// Likewise, unless the input has one row. The µop must then have that for each of its `rows`.
  void needs_broadcast(uint32_t input, uint32_t rows);
  /// This region of the result does not depend on the input.
  void ignores(uint32_t input) { account_for(input); }
  void starts_on(uint32_t cols);
  void field(std::string_view key, uint32_t actual, uint32_t wanted);
  void field(std::string_view key, float actual, float wanted);
  void field(std::string_view key, Register actual, Term wanted);
  /// The field must equal the node's attribute of its name.
  void attribute(std::string_view key, uint32_t actual) { field(key, actual, whole(key)); }
  void expect(bool condition, std::string_view otherwise);

  /// Once the rule has run. It is empty if the µop fits.
  std::string mismatch();

 private:
  double value_of(std::string_view key);
  void needs_piece(uint32_t input, Piece wanted);
  bool account_for(uint32_t input);

  const Step& step_;
  const NodeDecl& node_;
  std::span<const Piece> inputs_;
  uint64_t seen_inputs_ = 0, seen_attributes_ = 0;  // a bit each
  std::string mismatch_;
};

}  // namespace headrace::check
