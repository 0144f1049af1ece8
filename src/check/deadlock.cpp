#include "check/deadlock.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace headrace::check {
namespace {

using For = Wait::For;

/// A store that is still to be done, and that a load's counter or handoff needs.
const Event* awaited_store(const Step& step, std::span<const Waits> waits, const Wait& wait) {
  const Event& load = *wait.at;
  for (const CoreEvents& core : std::span(step.cores).first(waits.size())) {
    for (const Event& store : core.memory) {
      if (!store.is_store() || store.plane != load.plane) continue;
      const bool needed = wait.what == For::kCounter ? store.memory().signal == load.memory().wait
                                                     : store.memory().tensor == load.memory().tensor &&
                                                           store.rect().meets(load.rect());
      const Wait& unit = waits[store.core][unit_of(store)];
      const Event* next = unit.at != nullptr ? unit.at : waits[store.core][kControlUnit].at;
      if (needed && next != nullptr && &store >= next) return &store;
    }
  }
  return nullptr;
}

std::string reason(const Step& step, const Wait& wait) {
  const Event& event = *wait.at;
  const char* if_long = event.entries == Event::kAnyNumber ? ", if the tables make the run long" : "";
  switch (wait.what) {
    case For::kUnitRoom:
      return fmt::format("the control unit waits for room at a unit that has {} µops", kUnitDepth);
    case For::kQueueRoom:
      return fmt::format("the control unit waits for room in a queue of {} entries{}", kQueueEntries,
                         if_long);
    case For::kSlot:
      return fmt::format("the control unit waits for one of the {} slots{}", step.program.slots, if_long);
    case For::kAllocation: return "waits for the control unit to allocate for it";
    case For::kStore: return "waits for the store that its `after` names";
    case For::kCounter:
      return fmt::format("waits for the counter `{}`", step.program.dependencies[event.memory().wait].name);
    case For::kHandoff:
      return fmt::format("waits for {} to be stored",
                         step.region_text(event.memory().tensor, event.plane, event.rect()));
    case For::kPeer: return "waits for the other core of its cluster to get to the same multicast";
    case For::kToken: return "waits for a token from its compute stream";
    default: return "waits for its next load";
  }
}

}  // namespace

Fault explain_deadlock(const Step& step, std::span<const Waits> waits) {
  using Unit = std::pair<uint32_t, uint32_t>;  // core and number
  const auto is_busy = [](const Wait& wait) { return wait.at != nullptr; };
  const auto stuck =
      std::ranges::find_if(waits, [&](const Waits& core) { return std::ranges::any_of(core, is_busy); });
  Unit unit(stuck - waits.begin(), std::ranges::find_if(*stuck, is_busy) - stuck->begin());

  std::vector<Unit> path;
  std::vector<const Event*> awaited;  // by each unit of the path, where that is one µop
  while (std::ranges::count(path, unit) == 0) {
    const Wait& wait = waits[unit.first][unit.second];
    path.push_back(unit);
    awaited.push_back(wait.load);
    unit.second = wait.unit;
    if (wait.what == For::kPeer) unit.first = wait.load->core;
    if (wait.what != For::kCounter && wait.what != For::kHandoff) continue;
    const Event* store = awaited.back() = awaited_store(step, waits, wait);
    if (store == nullptr && !step.program.tasks.empty()) {
      return fault_at(*wait.at, Rule::kDeadlock,
                      "the load {}, but no store before its core's next claim is left to end that",
                      reason(step, wait));
    }
    if (store == nullptr) {
      return fault_at(*wait.at, Rule::kBalance, "the step does not store all of {}, so the load never ends",
                      step.region_text(wait.at->memory().tensor, wait.at->plane, wait.at->rect()));
    }
    unit = {store->core, unit_of(*store)};
  }

  Fault fault{Rule::kDeadlock, "each of these waits for the next, and the last for the first"};
  for (size_t i = std::ranges::find(path, unit) - path.begin(); i < path.size(); ++i) {
    const Wait& wait = waits[path[i].first][path[i].second];
    if (is_busy(wait)) fault.parts.emplace_back(wait.at, reason(step, wait));

    const auto [core, number] = i + 1 < path.size() ? path[i + 1] : unit;
    const Wait& next = waits[core][number];
    if (awaited[i] == nullptr || awaited[i] == next.at) continue;
    fault.parts.emplace_back(awaited[i], is_busy(next) && number != kControlUnit
                                             ? "is behind another µop in its unit"
                                             : "has not been reached by the control unit");
  }
  return fault;
}

}  // namespace headrace::check
