// Whatever a step sends, the same step receives. So each step leaves the queues empty, the slots free and the counters complete, and the next step starts from the same state.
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

/// The signals and the handoffs that a step sends to other cores.
struct Outgoing {
  std::map<std::pair<uint16_t, uint32_t>, uint32_t> signals;     // by dependency and plane
  std::vector<std::tuple<uint16_t, uint32_t, Rect>> handed_off;  // by tensor and plane

  bool operator==(const Outgoing&) const = default;
};

/// Proves that each counter in use gets exactly its signals. Counters and handoffs carry over from launch
/// to launch, so all cases must publish what the `first` did.
void balance_signals(Step& step, std::optional<Outgoing>& first);

}  // namespace headrace::check
