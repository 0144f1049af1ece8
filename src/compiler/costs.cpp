#include "compiler/costs.h"

#include <algorithm>
#include <functional>
#include <span>
#include <vector>

#include "isa/operands.h"
#include "isa/text_scanner.h"

namespace headrace {
namespace {

constexpr TextFormat kMachineFormat{"headrace-machine", 4, "description"};
constexpr double kMostValue = 1e9;
constexpr size_t kEdgeTerms = 3;

/// A line of the text.
struct Entry {
  std::string_view name;
  std::span<double> values;
  double least = 0;
  bool is_uop = false;  // a description may lack such a line, or one that has a default
  bool has_default = false;
};

std::vector<Entry> entries_of(Costs& costs) {
  constexpr double kLeastRate = 1e-3;
  std::vector<Entry> entries{
      {"cores", {&costs.cores, 1}, 1},
      {"local_bytes", {&costs.local_bytes, 1}},
      {"memory_rate", {&costs.memory_rate, 1}, kLeastRate},
      {"cache_rate", {&costs.cache_rate, 1}, kLeastRate},
      {"shared_rate", {&costs.shared_rate, 1}, kLeastRate},
      {"core_rate", {&costs.core_rate, 1}, kLeastRate},
      {"step", {&costs.step_ns, 1}},
      {"spread", {&costs.spread_ns, 1}},
      {"queue", {&costs.queue_ns, 1}},
      {"drag", {&costs.drag, 1}},
      {"claim", {&costs.claim_ns, 1}},
      {.name = "drain", .values = {&costs.drain_ns, 1}, .has_default = true},
      {"split", costs.split},
      {"handoff", std::span(costs.handoff).first(kEdgeTerms)},
      {"counter", std::span(costs.counter).first(kEdgeTerms)},
      {.name = "link_rate", .values = {&costs.link_rate, 1}, .least = kLeastRate, .has_default = true},
      {.name = "link", .values = costs.link_ns, .has_default = true}};
  for (const std::string_view line : cost_lines()) entries.push_back({line, costs.of(line), 0, true});
  return entries;
}

/// Reads one of the entries that are `left`, and takes it out of them.
void read_entry(Scanner& line, std::vector<Entry>& left) {
  const std::string_view name = line.name("the name of a cost");
  const auto entry = std::ranges::find(left, name, &Entry::name);
  require(entry != left.end(), "`{}` is not a cost, or is given twice", name);
  for (double& value : entry->values) {
    value = line.real();
    require(value >= entry->least && value <= kMostValue, "`{}` has {:g}, but takes numbers from {} to {}",
            name, value, entry->least, kMostValue);
  }
  left.erase(entry);
}

}  // namespace

const std::vector<std::string_view>& cost_lines() {
  static const auto lines = [] {
    std::vector<std::string_view> names;
    for (const OpcodeInfo* info : all_opcodes()) {
      if (info->signature != nullptr && info->is_built_in() && !info->short_form) names.push_back(info->name);
    }
    names.emplace_back("apply");
    return names;
  }();
  return lines;
}

size_t cost_line_of(std::string_view mnemonic) {
  const std::vector<std::string_view>& lines = cost_lines();
  return std::find(lines.begin(), lines.end() - 1, mnemonic) - lines.begin();
}

Terms uop_terms(const Uop& uop, uint32_t tiles) {
  const Signature signature(uop);
  double bytes = 0;
  for (const Operand& operand : signature.operands)
    bytes += static_cast<double>(operand.rows) * static_cast<double>(operand.row_bytes());
  const double all = tiles * signature.tile_share;
  return {1, bytes / 1024, all, all * signature.rows_per_tile, signature.has_slow_tiles ? all : 0};
}

Terms edge_terms(uint64_t bytes, uint32_t rows) {
  return {1, static_cast<double>(bytes) / 1024, static_cast<double>(rows)};
}

std::string to_text(const Costs& costs) {
  std::string text = kMachineFormat.first_line();
  Costs copy = costs;
  for (const Entry& entry : entries_of(copy)) {
    text += fmt::format("{:14}", entry.name);
    for (const double value : entry.values) text += fmt::format(" {:8}", static_cast<float>(value));
    text += '\n';
  }
  return text;
}

Costs parse_costs(std::string_view text, std::string_view source,
                  Terms (*fallback)(const Costs&, std::string_view)) {
  Costs costs;
  std::vector<Entry> left = entries_of(costs);
  uint32_t number = 0;
  try {
    kMachineFormat.read_lines(text, number, [&](Scanner& line) { read_entry(line, left); });
    std::erase_if(left, std::mem_fn(&Entry::has_default));
    for (const Entry& entry : left) require(entry.is_uop, "`{}` is missing", entry.name);
  } catch (const InputError& error) {
    refuse("{}:{}: {}", source, number, error.what());
  }
  for (const Entry& entry : left) costs.of(entry.name) = fallback(costs, entry.name);
  return costs;
}

Terms nearest_built_in(const Costs& costs, std::string_view line) {
  const auto distance = [&](const Costs* other) { return std::abs(other->memory_rate - costs.memory_rate); };
  return std::ranges::min({&Costs::cpu(), &Costs::h100(), &Costs::h200()}, {}, distance)->of(line);
}

}  // namespace headrace
