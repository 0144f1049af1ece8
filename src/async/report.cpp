#include "async/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <span>

namespace headrace::async::detail {
namespace {

std::string place_of(const Record& record) {
  return fmt::format("{}:{}", static_cast<const char*>(record.file), record.line);
}

std::string headline(const Plan& plan, const Status& status) {
  const Record& fault = status.fault;
  switch (status.ending) {
    case Ending::kExhausted:
      return fmt::format("the arena of {} bytes is exhausted: executor {} found no room for a frame of {}",
                         plan.arena_bytes, fault.executor, fault.seen);
    case Ending::kBadCopy:
      return fmt::format(
          "{}: a copy of {} bytes, from {} past a multiple of 16, was refused. It must start on 16 bytes, be "
          "a "
          "multiple of 16 long, and fit a slot of {}",
          place_of(fault), fault.seen, fault.wanted, plan.slot_bytes);
    case Ending::kBusySlot:
      return fmt::format("{}: a copy was refused, since another task is copying to or from its slot",
                         place_of(fault));
    case Ending::kDeadline:
      return fmt::format("the tasks stalled: they had not finished after {} ms",
                         plan.deadline_ns / 1'000'000);
    default: return "the tasks were stopped, since their program had ended early";
  }
}

std::string activity(const Plan& plan, const Record& record) {
  switch (record.obstacle) {
    case Obstacle::kItem: return "waited for an item from a channel";
    case Obstacle::kRoom: return "waited for room in a channel";
    case Obstacle::kCounter:
      return fmt::format("waited for a counter, which had {} of {} signals", record.seen, record.wanted);
    case Obstacle::kSlot: return fmt::format("waited for a slot, of which an executor has {}", plan.slots);
    case Obstacle::kCopy: return "waited for a copy";
    default: return "yielded";
  }
}

}  // namespace

std::string describe(const Plan& plan, const Status& status) {
  struct Alike {
    uint32_t executor, tasks = 0;
  };
  const std::span records(static_cast<const Record*>(status.records),
                          std::min(status.waiting, Status::kRecords));
  std::map<std::string, Alike> waits;
  for (const Record& record : records)
    waits.try_emplace(place_of(record) + ": " + activity(plan, record), Alike{record.executor})
        .first->second.tasks++;

  std::string text = headline(plan, status);
  for (const auto& [wait, alike] : waits) {
    text += fmt::format("\n  executor {}, {}", alike.executor, wait);
    if (alike.tasks > 1) text += fmt::format(" (likewise {} more)", alike.tasks - 1);
  }
  if (status.waiting > records.size())
    text += fmt::format("\n  and {} more tasks", status.waiting - records.size());
  return text;
}

}  // namespace headrace::async::detail
