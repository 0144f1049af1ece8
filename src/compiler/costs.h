// The machine description: what µops, the edges between them, and bytes cost on a kind of device.
#pragma once

#include <array>
#include <cstdint>
#include <numeric>
#include <string>
#include <string_view>
#include <vector>

#include "isa/uop.h"

namespace headrace {

/// The cost model is linear: a time is the dot product of counts and of the nanoseconds for each.
using Terms = std::array<double, 5>;

inline double dot(const Terms& a, const Terms& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

/// The counts of a compute µop: 1, the KiB of its places, its tiles, its tiles times its rows, and its slow
/// tiles. Its Signature gives the last two.
Terms uop_terms(const Uop& uop, uint32_t tiles);

/// An *edge* is the latency from one task's last compute µop to the first of a task that needs its result.
/// Its counts are 1, the KiB that the second task loads into its arena, and the most rows of any such load.
Terms edge_terms(uint64_t bytes, uint32_t rows);

/// The names of the lines for compute µops: each built-in mnemonic, and last `apply`, for all other
/// operators.
const std::vector<std::string_view>& cost_lines();
size_t cost_line_of(std::string_view mnemonic);

struct Costs {
  double cores = 1, local_bytes = 0;  // for simulations only; a device reports its own

  // In bytes a nanosecond, which is GB/s.
  double memory_rate = 1;  // of all cores together
  double cache_rate = 1;   // of all cores, for tiles that were prefetched
  double shared_rate = 1;  // of all cores, for results that many of them read
  double core_rate = 1;    // of one core

  double step_ns = 0;                 // to close a step
  double spread_ns = 0;               // how long the last core trails the mean one in a long stage
  double queue_ns = 0;                // extra time for an edge while memory is busy
  double drag = 0;                    // the fraction by which prefetching slows µops and edges
  double claim_ns = 0;                // extra time for a claimed task
  double drain_ns = 50e3;             // from a launch's end to the next, if the host acts in between
  std::array<double, 2> split{1, 1};  // the slowdown of matrix and of vector µops in a split core
  Terms handoff{}, counter{};
  // Between ranks. The defaults are NVLink's, from the sources in docs/several-gpus.md.
  double link_rate = 375;                    // from a rank to all the others together
  std::array<double, 2> link_ns{600, 3400};  // the extra time of a handoff, and of a counter
  std::vector<Terms> uops = std::vector<Terms>(cost_lines().size());

  /// An operator that has no line of its own has that of `apply`.
  Terms& of(std::string_view mnemonic) { return uops[cost_line_of(mnemonic)]; }
  const Terms& of(std::string_view mnemonic) const { return uops[cost_line_of(mnemonic)]; }

  bool operator==(const Costs&) const = default;

  static const Costs& h100();
  static const Costs& h200();
  static const Costs& cpu();
  /// An imagined device, whose cores have separate matrix, vector and DMA engines.
  static const Costs& npu();
};

std::string to_text(const Costs& costs);

/// What a compute µop costs on the built-in device whose memory is most like that of `costs`.
Terms nearest_built_in(const Costs& costs, std::string_view line);

/// `fallback` supplies each compute µop that has no line. Throws InputError, with a message that starts
/// `source:line:`.
Costs parse_costs(std::string_view text, std::string_view source,
                  Terms (*fallback)(const Costs&, std::string_view) = nearest_built_in);

}  // namespace headrace
