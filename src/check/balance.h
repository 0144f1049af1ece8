// Whatever a step sends, the same step receives. So each step leaves the queues empty, the slots free and
// the counters level, as the first one found them.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "check/step.h"

namespace headrace::check {

/// Pairs each load with the compute µop that takes its entries, and each token with its store. That gives
/// every event its time.
void balance_queues(Step& step);

/// What a step makes known to other cores.
struct Publications {
  std::map<std::pair<uint16_t, uint32_t>, uint32_t> signals;     // by dependency and plane
  std::vector<std::tuple<uint16_t, uint32_t, Rect>> handed_off;  // by tensor and plane

  bool operator==(const Publications&) const = default;
};

/// Proves that each counter in use gets exactly its signals. Counters and handoffs carry over from launch
/// to launch, so all cases must publish what the `first` did.
void balance_publications(Step& step, std::optional<Publications>& first);

}  // namespace headrace::check
