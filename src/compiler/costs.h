// The machine description: what µops, the edges between them, and bytes cost on a kind of device.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "isa/uop.h"

namespace headrace {

/// Counts of things, or the nanoseconds that one of each takes.
using Terms = std::array<double, 4>;

inline double dot(const Terms& a, const Terms& b) {
  return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
}

/// A compute µop whose tiles are all there counts as: itself, the KiB of its places, its tiles, and its tiles
/// times its rows.
Terms uop_terms(const Uop& uop, uint32_t tiles);

/// An edge lasts from the end of one task's last compute µop to the start of the next task's first. It counts
/// as: itself, the KiB that the next task loads into its arena, and the rows of the tallest of those loads.
Terms edge_terms(uint64_t bytes, uint32_t rows);

struct Costs {
  // In bytes a nanosecond, which is GB/s.
  double memory_rate = 1;  // of all cores together
  double cache_rate = 1;   // likewise, for tiles that have been prefetched
  double core_rate = 1;    // of one core

  double step_ns = 0;  // to close a step
  Terms handoff{}, counter{};
  std::array<Terms, kOpcodes.size()> uops{};

  Terms& of(Opcode opcode) { return uops[static_cast<size_t>(opcode)]; }
  const Terms& of(Opcode opcode) const { return uops[static_cast<size_t>(opcode)]; }

  /// Prefetching costs a little bandwidth, and is of use only if the cores can catch up afterwards.
  bool prefetch_pays() const { return cache_rate > 1.1 * memory_rate; }

  bool operator==(const Costs&) const = default;

  static const Costs& h100();
  static const Costs& h200();
  static const Costs& cpu();
};

std::string to_text(const Costs& costs);

/// Throws InputError, with a message that starts `source:line:`. A compute µop that the text does not list,
/// as one that is newer than it, costs what `copy` does.
Costs parse_costs(std::string_view text, std::string_view source);

}  // namespace headrace
