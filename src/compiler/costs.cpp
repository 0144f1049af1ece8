#include "compiler/costs.h"

#include <algorithm>
#include <span>
#include <vector>

#include "isa/footprint.h"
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
  std::optional<Opcode> opcode{};  // of the line for a compute µop, which a description may lack
};

std::vector<Entry> entries_of(Costs& costs) {
  constexpr double kLeastRate = 1e-3;
  std::vector<Entry> entries{{"cores", {&costs.cores, 1}, 1},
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
                             {"split", costs.split},
                             {"handoff", std::span(costs.handoff).first(kEdgeTerms)},
                             {"counter", std::span(costs.counter).first(kEdgeTerms)}};
  for (const OpcodeInfo& info : kOpcodes) {
    if (info.kind == UopKind::kCompute)
      entries.push_back({info.mnemonic, costs.of(info.opcode), 0, info.opcode});
  }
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

Terms uop_terms(const Uop& uop, uint32_t tiles) {
  if (gives_tiles(uop.opcode)) {
    const bool is_double =
        uop.opcode == Opcode::kMatmul && weight_panels(ProductFields::of(uop.compute)) == 2;
    return {1, 0, static_cast<double>(tiles), 0, is_double ? static_cast<double>(tiles) : 0};
  }
  double bytes = 0;
  for (const Operand& operand : operands_of(uop))
    bytes += static_cast<double>(operand.rows) * static_cast<double>(operand.row_bytes());
  const ComputeFields& fields = uop.compute;
  const double all = tiles;
  if (uop.opcode == Opcode::kApply) return {1, bytes / 1024, all};
  const bool is_matvec = uop.opcode == Opcode::kMatvec || uop.opcode == Opcode::kShrink;
  return {1, bytes / 1024, all, all * fields.rows, is_matvec && !matvec_is_plain(fields) ? all : 0};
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

Costs parse_costs(std::string_view text, std::string_view source, Terms (*fallback)(const Costs&, Opcode)) {
  Costs costs;
  std::vector<Entry> left = entries_of(costs);
  uint32_t number = 0;
  try {
    kMachineFormat.read_lines(text, number, [&](Scanner& line) { read_entry(line, left); });
    for (const Entry& entry : left) require(entry.opcode.has_value(), "`{}` is missing", entry.name);
  } catch (const InputError& error) {
    refuse("{}:{}: {}", source, number, error.what());
  }
  for (const Entry& entry : left) costs.of(*entry.opcode) = fallback(costs, *entry.opcode);
  return costs;
}

Terms nearest_built_in(const Costs& costs, Opcode opcode) {
  const auto distance = [&](const Costs* other) { return std::abs(other->memory_rate - costs.memory_rate); };
  return std::ranges::min({&Costs::cpu(), &Costs::h100(), &Costs::h200()}, {}, distance)->of(opcode);
}

}  // namespace headrace
