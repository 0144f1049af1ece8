// The machine description: what µops, the edges between them, and bytes cost on a kind of device.
#pragma once

#include <array>
#include <cstdint>
#include <numeric>
#include <string>
#include <string_view>

#include "isa/uop.h"

namespace headrace {

/// Counts of things, or the nanoseconds that one of each takes.
using Terms = std::array<double, 5>;

inline double dot(const Terms& a, const Terms& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

/// A compute µop whose tiles are all there counts as: itself, the KiB of its places, its tiles, its tiles
/// times its rows, and its *awkward* tiles. Those are a matvec's that is not plain, and a matmul's that has
/// two panels of weights. The tensor cores take as long for any number of rows.
Terms uop_terms(const Uop& uop, uint32_t tiles);

/// An edge lasts from the end of one task's last compute µop to the start of the next task's first. It counts
/// as: itself, the KiB that the next task loads into its arena, and the rows of the tallest of those loads.
Terms edge_terms(uint64_t bytes, uint32_t rows);

struct Costs {
  double cores = 1, local_bytes = 0;  // for a simulation; a device has its own

  // In bytes a nanosecond, which is GB/s.
  double memory_rate = 1;  // of all cores together
  double cache_rate = 1;   // likewise, for tiles that have been prefetched
  double shared_rate = 1;  // likewise, for results, which many cores read
  double core_rate = 1;    // of one core

  double step_ns = 0;    // to close a step
  double spread_ns = 0;  // by which the last core trails the mean one, in a stage that far outlasts its slots
  double queue_ns = 0;   // that an edge takes longer while memory is busy
  double drag = 0;       // the share by which prefetching slows µops and edges
  double claim_ns = 0;   // by which a claimed task takes longer
  std::array<double, 2> split{1, 1};  // the factors by which matrix and vector µops do, in a split core
  Terms handoff{}, counter{};
  std::array<Terms, kOpcodes.size()> uops{};

  Terms& of(Opcode opcode) { return uops[static_cast<size_t>(opcode)]; }
  const Terms& of(Opcode opcode) const { return uops[static_cast<size_t>(opcode)]; }

  bool operator==(const Costs&) const = default;

  static const Costs& h100();
  static const Costs& h200();
  static const Costs& cpu();
  /// Of no real device: one whose cores have separate matrix, vector and DMA engines.
  static const Costs& npu();
};

std::string to_text(const Costs& costs);

/// What a compute µop costs on the built-in device whose memory is most like that of `costs`.
Terms nearest_built_in(const Costs& costs, Opcode opcode);

/// `fallback` supplies each compute µop that has no line. Throws InputError, with a message that starts
/// `source:line:`.
Costs parse_costs(std::string_view text, std::string_view source,
                  Terms (*fallback)(const Costs&, Opcode) = nearest_built_in);

}  // namespace headrace
