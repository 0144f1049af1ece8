#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "check/step.h"

namespace headrace::check {

/// The unit that carries out a memory µop.
inline uint32_t unit_of(const Event& event) {
  return event.is_store() ? kFirstStoreUnit + event.stream
                          : kFirstLoadUnit + event.memory().flow % kLoadUnits;
}

/// Why a unit cannot go on.
struct Wait {
  enum class For : uint8_t {
    kWork,
    kUnitRoom,
    kQueueRoom,
    kSlot,
    kAllocation,
    kStore,
    kCounter,
    kHandoff,
    kToken,
    kLoad,
    kPeer
  };

  For what = For::kWork;
  const Event* at = nullptr;
  uint32_t unit = kControlUnit;  // that it waits for, on its own core or for kPeer the other; none for a
                                 // counter or a handoff
  const Event* load = nullptr;   // the load that a compute µop waits for
};

using Waits = std::array<Wait, kUnitsPerCore>;

/// Follows the waits of stuck cores, from a unit that has something left to do, until they form a cycle.
Fault explain_deadlock(const Step& step, std::span<const Waits> waits);

}  // namespace headrace::check
