#include "compiler/costs.h"

#include <algorithm>
#include <span>
#include <vector>

#include "isa/footprint.h"
#include "isa/operands.h"
#include "isa/text_scanner.h"

namespace headrace {
namespace {

constexpr std::string_view kMagic = "headrace-machine";
constexpr uint32_t kVersion = 4;  // a new line needs a new one, and a value for older files

/// The lines that version 1 lacks, each with the first that has it.
constexpr auto kAddedLines = std::to_array<std::pair<std::string_view, uint32_t>>({{"matmul", 2},
                                                                                   {"attention_rows", 2},
                                                                                   {"shrink", 3},
                                                                                   {"expand", 3},
                                                                                   {"route", 3},
                                                                                   {"weigh", 3},
                                                                                   {"cores", 4},
                                                                                   {"local_bytes", 4},
                                                                                   {"claim", 4},
                                                                                   {"split", 4},
                                                                                   {"softmax", 4},
                                                                                   {"choose", 4},
                                                                                   {"deal", 4},
                                                                                   {"combine", 4},
                                                                                   {"apply", 4}});
constexpr double kMostValue = 1e9;
constexpr size_t kEdgeTerms = 3;

/// A line of the text.
struct Entry {
  std::string_view name;
  std::span<double> values;
  double least = 0;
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
    if (info.kind == UopKind::kCompute) entries.push_back({info.mnemonic, costs.of(info.opcode)});
  }
  return entries;
}

uint32_t read_version(Scanner& line) {
  if (!line.accept(kMagic)) line.expected(fmt::format("`{} {}`", kMagic, kVersion));
  const uint32_t version = line.number();
  require(version >= 1 && version <= kVersion,
          "this is a version {} description, and only versions 1 to {} can be read", version, kVersion);
  return version;
}

void drop_later_lines(uint32_t version, std::vector<Entry>& entries) {
  for (const auto& [name, since] : kAddedLines) {
    if (since > version) entries.erase(std::ranges::find(entries, name, &Entry::name));
  }
}

/// The lines that an older version lacks are those of the built-in device that is most like it.
void upgrade(uint32_t version, Costs& costs) {
  Costs nearest =
      *std::ranges::min({&Costs::cpu(), &Costs::h100(), &Costs::h200()}, {},
                        [&](const Costs* other) { return std::abs(other->memory_rate - costs.memory_rate); });
  const std::vector<Entry> own = entries_of(costs), others = entries_of(nearest);
  for (const auto& [name, since] : kAddedLines) {
    const auto line = std::ranges::find(own, name, &Entry::name) - own.begin();
    if (since > version) std::ranges::copy(others[line].values, own[line].values.begin());
  }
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
  const bool is_product = uop.opcode == Opcode::kMatvec || uop.opcode == Opcode::kShrink;
  return {1, bytes / 1024, all, all * fields.rows, is_product && !matvec_is_plain(fields) ? all : 0};
}

Terms edge_terms(uint64_t bytes, uint32_t rows) {
  return {1, static_cast<double>(bytes) / 1024, static_cast<double>(rows)};
}

std::string to_text(const Costs& costs) {
  std::string text = fmt::format("{} {}\n", kMagic, kVersion);
  Costs copy = costs;
  for (const Entry& entry : entries_of(copy)) {
    text += fmt::format("{:14}", entry.name);
    for (const double value : entry.values) text += fmt::format(" {:8}", static_cast<float>(value));
    text += '\n';
  }
  return text;
}

Costs parse_costs(std::string_view text, std::string_view source) {
  Costs costs;
  std::vector<Entry> left = entries_of(costs);
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  uint32_t number = 0, version = 0;
  try {
    for (size_t start = 0; start < text.size() || number == 0;) {
      const size_t end = std::min(text.find('\n', start), text.size());
      Scanner line(text.substr(start, end - start));
      start = end + 1;
      if (++number == 1) version = read_version(line);
      if (number == 1) drop_later_lines(version, left);
      if (number > 1 && !line.done()) read_entry(line, left);
      if (!line.done()) line.expected("the end of the line");
    }
    if (!left.empty()) refuse("`{}` is missing", left.front().name);
  } catch (const InputError& error) {
    refuse("{}:{}: {}", source, number, error.what());
  }
  if (version < kVersion) upgrade(version, costs);
  return costs;
}

}  // namespace headrace
