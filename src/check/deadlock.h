#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "check/step.h"

namespace headrace::check {

// A core's units, by number.
constexpr uint32_t kControl = 0;
constexpr uint32_t kFirstLoader = 1;
constexpr uint32_t kFirstStorer = kFirstLoader + kLoadUnits;
constexpr uint32_t kFirstComputer = kFirstStorer + kMaxStreams;
constexpr uint32_t kUnits = kFirstComputer + kMaxStreams;

/// The unit that carries out a memory µop.
inline uint32_t unit_of(const Event& event) {
  return event.is_store() ? kFirstStorer + event.stream : kFirstLoader + event.memory().flow % kLoadUnits;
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
    kTwin
  };

  For what = For::kWork;
  const Event* at = nullptr;
  uint32_t unit = kControl;     // of the same core, that it waits for; a counter or a handoff has none, and a
                                // twin is in another
  const Event* load = nullptr;  // that a compute µop is to take
};

using Waits = std::array<Wait, kUnits>;

/// Follows the waits of stuck cores, from a unit that has something left to do, until they form a cycle.
Fault explain_deadlock(const Step& step, std::span<const Waits> waits);

}  // namespace headrace::check
