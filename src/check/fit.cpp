#include "check/fit.h"

#include <bit>
#include <cmath>

namespace headrace::check {
namespace {

std::string wrong_field(std::string_view key, const auto& actual, const auto& wanted) {
  return fmt::format("`{}` is {}, but should be {}", key, actual, wanted);
}

uint64_t bit(size_t number) { return number < 64 ? uint64_t{1} << number : 0; }

}  // namespace

Shape shape_of(const Program& program, uint32_t node) {
  const NodeDecl& decl = program.nodes[node];
  if (!decl.op.empty()) return {decl.dtype, decl.rows, decl.cols};
  const Layout& layout = program.tensors[decl.tensor].layout;
  return {layout.dtype, layout.rows, layout.cols};
}

Fit::Fit(Step& step, const Event& own, uint32_t node, std::span<const Piece> inputs)
    : event(own),
      tables(step.tables),
      row(inputs[0].row),
      col(inputs[0].col),
      step_(step),
      node_(step.program.nodes[node]),
      inputs_(inputs) {}

Shape Fit::shape(uint32_t input) const {
  return input < node_.inputs.size() ? shape_of(step_.program, node_.inputs[input])
                                     : Shape{.rows = 1, .cols = 1};
}

const Attributes& Fit::attributes() {
  for (const auto& [key, value] : node_.attributes) value_of(key);
  return node_.attributes;
}

double Fit::value_of(std::string_view key) {
  const auto found = node_.attributes.find(key);
  if (found == node_.attributes.end()) return 0;
  seen_attributes_ |= bit(std::distance(node_.attributes.begin(), found));
  return found->second;
}

uint32_t Fit::whole(std::string_view attribute) {
  const double value = value_of(attribute);
  if (value >= 0 && value <= INT32_MAX && value == std::trunc(value)) return static_cast<uint32_t>(value);
  expect(false, fmt::format("the node's `{}` is not a whole number from 0 to {}", attribute, INT32_MAX));
  return 0;
}

float Fit::real(std::string_view attribute) { return static_cast<float>(value_of(attribute)); }

bool Fit::account_for(uint32_t input) {
  seen_inputs_ |= bit(input);
  expect(input < node_.inputs.size(), "the node has too few inputs");
  return input < node_.inputs.size();
}

Term Fit::element(uint32_t input, uint32_t table_row, uint32_t table_col) {
  if (!account_for(input)) return {};
  const NodeDecl& table = step_.program.nodes[node_.inputs[input]];
  if (table.op.empty()) return tables.element(table.tensor, table_row, table_col);
  expect(false, fmt::format("the node's input {} is a table, so it must be a source", input));
  return {};
}

void Fit::needs(uint32_t input, uint32_t from_row, uint32_t from_col) {
  needs_piece(input, {has(input).node, from_row, from_col});
}

void Fit::needs_broadcast(uint32_t input, uint32_t rows) {
  shape(input).rows == 1 ? needs_piece(input, {has(input).node, 0, col, rows > 1}) : needs(input);
}

void Fit::needs_piece(uint32_t input, Piece wanted) {
  if (!account_for(input)) return;
  if (input >= inputs_.size()) {
    expect(false, "it has nothing of " + step_.node_text(node_.inputs[input]));
  } else if (inputs_[input] != wanted) {
    expect(false, fmt::format("for the result at [{}, {}] it needs {}, but has {}", row, col,
                              step_.piece_text(wanted), step_.piece_text(inputs_[input])));
  }
}

void Fit::starts_on(uint32_t cols) {
  if (col % cols != 0)
    expect(false, fmt::format("it starts at column {}, not on a multiple of {}", col, cols));
}

void Fit::field(std::string_view key, uint32_t actual, uint32_t wanted) {
  if (actual != wanted) expect(false, wrong_field(key, actual, wanted));
}

void Fit::field(std::string_view key, float actual, float wanted) {
  if (actual != wanted) expect(false, wrong_field(key, actual, wanted));
}

void Fit::field(std::string_view key, Register actual, Term wanted) {
  if (term(actual) != wanted) expect(false, wrong_field(key, tables.text(term(actual)), tables.text(wanted)));
}

void Fit::expect(bool condition, std::string_view otherwise) {
  if (!condition && mismatch_.empty()) mismatch_ = otherwise;
}

std::string Fit::mismatch() {
  expect(std::cmp_equal(std::popcount(seen_inputs_), node_.inputs.size()), "the node has too many inputs");
  expect(std::cmp_equal(std::popcount(seen_attributes_), node_.attributes.size()),
         "the node has an attribute that its operator does not");
  return std::move(mismatch_);
}

}  // namespace headrace::check
