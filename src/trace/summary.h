// Where a step went. docs/tracing.md defines each figure.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "trace/critical_path.h"
#include "trace/timeline.h"

namespace headrace::trace {

constexpr size_t kHopKinds = static_cast<size_t>(HopKind::kDispatch) + 1;

/// Summed over layers and cores.
struct OperatorSummary {
  std::string name;
  uint32_t streams = 0;  // the compute streams that run it
  uint64_t bytes = 0;
  Nanos streaming = 0;
  Nanos starved = 0;  // a part of `streaming`
  Nanos computing = 0;
  Nanos waiting = 0;
  std::map<std::string, Nanos> waiting_for;  // by the awaited operator, or by the load if it had no producer

  std::array<Nanos, kHopKinds> path{};  // its part of the critical path, by HopKind
  Nanos memory_idle = 0;                // during that part
};

struct HopSummary {
  std::string name;
  uint32_t count = 0;
  Nanos time = 0;
};

struct Summary {
  uint64_t bytes = 0;
  Nanos memory_idle = 0;
  std::vector<OperatorSummary> operators;
  std::vector<HopSummary> hops;  // longest first, with each compute µop under its own name
};

Summary summarise(const Timeline& timeline);

/// The summary as tables.
std::string to_text(const Timeline& timeline);

}  // namespace headrace::trace
