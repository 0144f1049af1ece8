#include "check/preconditions.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "isa/require.h"
#include "isa/text_lines.h"

namespace headrace {
namespace {

std::vector<uint16_t> tables_of(const Precondition& precondition) {
  if (const auto* rule = std::get_if<Unread>(&precondition)) return {rule->table, rule->pages, rule->lengths};
  return {std::visit([](const auto& rule) { return rule.table; }, precondition)};
}

}  // namespace

TableGuard::TableGuard(const Program& program)
    : declarations_{.tensors = program.tensors, .preconditions = program.preconditions},
      stored_(stored_tensors(program)) {
  for (const Precondition& precondition : program.preconditions) {
    for (const uint16_t id : tables_of(precondition)) {
      const Layout& layout = program.tensors[id].layout;
      tables_[id].resize(layout.total_rows() * layout.cols);
    }
  }
}

void TableGuard::write(std::string_view name, uint64_t first_row, std::span<const std::byte> data) {
  for (auto& [id, elements] : tables_) {
    const TensorDecl& table = declarations_.tensors[id];
    if (table.name != name) continue;
    const uint64_t first = first_row * table.layout.cols;
    ensure(first + data.size() / sizeof(int32_t) <= elements.size(), "a write is within its table");
    std::memcpy(elements.data() + first, data.data(), data.size());
  }
}

void TableGuard::require_preconditions(uint64_t first_step, uint32_t steps) const {
  for (const Precondition& precondition : declarations_.preconditions) {
    uint32_t period = 1;
    for (const uint16_t id : tables_of(precondition)) {
      if (!stored_[id]) period = std::max(period, declarations_.tensors[id].layout.copies);
    }
    for (uint64_t step = first_step; step < first_step + std::min(steps, period); ++step) {
      std::visit([&](const auto& rule) { expect(rule, step); }, precondition);
    }
  }
}

std::span<const int32_t> TableGuard::row(uint16_t table, uint64_t step, uint32_t number) const {
  const Layout& layout = declarations_.tensors[table].layout;
  return std::span(tables_.at(table))
      .subspan((layout.first_row(step, 0) + number) * layout.cols, layout.cols);
}

void TableGuard::violated(const Precondition& rule, uint16_t table, uint64_t step, uint32_t number,
                          uint32_t col) const {
  refuse("in step {}, {}[{}, {}] is {}, which breaks `{}`", step, declarations_.tensors[table].name, number,
         col, row(table, step, number)[col], precondition_text(declarations_, rule));
}

void TableGuard::expect(const InRange& rule, uint64_t step) const {
  for (uint32_t number = rule.row; number < rule.row + rule.rows; ++number) {
    const std::span<const int32_t> values = row(rule.table, step, number);
    for (uint32_t col = rule.col; col < rule.col + rule.cols; ++col) {
      if (values[col] < rule.least || values[col] > rule.most) violated(rule, rule.table, step, number, col);
    }
  }
}

void TableGuard::expect(const Distinct& rule, uint64_t step) const {
  std::set<int32_t> seen;
  for (uint32_t number = 0; number < declarations_.tensors[rule.table].layout.rows; ++number) {
    if (!seen.insert(row(rule.table, step, number)[0]).second) violated(rule, rule.table, step, number, 0);
  }
}

void TableGuard::expect(const Unread& rule, uint64_t step) const {
  const int64_t page_rows = rule.page_rows;
  const int64_t length = int64_t{row(rule.lengths, step, rule.length_row)[0]} - rule.less;
  const std::span<const int32_t> pages = row(rule.pages, step, rule.pages_row);
  for (uint32_t number = 0; number < declarations_.tensors[rule.table].layout.rows; ++number) {
    const int64_t slot = row(rule.table, step, number)[0];
    // The pages in which the slot's row would be a position below the length.
    const int64_t count =
        std::clamp<int64_t>(ceil_div(length - slot % page_rows, page_rows), 0, std::ssize(pages));
    if (std::ranges::count(pages.first(count), static_cast<int32_t>(slot / page_rows)) != 0) {
      violated(rule, rule.table, step, number, 0);
    }
  }
}

}  // namespace headrace
