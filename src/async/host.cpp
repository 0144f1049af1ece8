#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "headrace/async/detail/backend.h"
#include "headrace/error.h"
#include "isa/require.h"

namespace headrace::async::detail {
namespace {

constexpr uint32_t kMaxExecutors = 4096;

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
          "a multiple of 16 long, and fit a slot of {}",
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
  switch (record.reason) {
    case WaitReason::kItem: return "waited for an item from a channel";
    case WaitReason::kRoom: return "waited for room in a channel";
    case WaitReason::kCounter:
      return fmt::format("waited for a counter, which had {} of {} signals", record.seen, record.wanted);
    case WaitReason::kSlot: return fmt::format("waited for a slot, of which an executor has {}", plan.slots);
    case WaitReason::kCopy: return "waited for a copy";
    default: return "yielded";
  }
}

/// Says why a run ended early, and what its tasks were waiting for.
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

/// What is copied back after a run. The executors' tables follow it in memory.
struct Outcome {
  std::byte call[Host::kCallBytes];
  Status status;
};

size_t shared_bytes(uint32_t executors) {
  return sizeof(Outcome) + executors * (sizeof(uint32_t) + (kDequeCells + 1) * sizeof(void*));
}

}  // namespace

Host::Host(std::unique_ptr<Backend> backend, const Options& options)
    : backend_(std::move(backend)), options_(options) {
  if (options_.executors == 0) options_.executors = backend_->default_executors();
  require(options_.executors <= kMaxExecutors, "`executors` is {}, and may be at most {}", options_.executors,
          kMaxExecutors);
  require(options.slots <= kMaxSlots, "`slots` is {}, and may be at most {}", options.slots, kMaxSlots);
  require(options.slot_bytes % 128 == 0 && options.slot_bytes > 0 && options.slot_bytes < 1 << 20,
          "`slot_bytes` is {}, and must be a positive multiple of 128 below 1 MiB", options.slot_bytes);
  require(options.deadline.count() > 0, "`deadline` is {} ms, and must be positive",
          options.deadline.count());
  options_.deadline = std::min<std::chrono::milliseconds>(options.deadline, std::chrono::years(100));
  arena_ = static_cast<std::byte*>(backend_->allocate(options.arena_bytes));
}

void Host::run(Entry entry, uint32_t roots, std::span<std::byte> call) {
  const Plan plan = begin(options_.executors, roots, call);
  backend_->run(plan, entry);
  end(plan, call, {});
}

void Host::run(Companion& companion, uint32_t steps, std::span<std::byte> call) {
  require(steps > 0, "a program runs for at least one step");
  const Plan plan = begin(companion.executors(), 1, call);
  end(plan, call, companion.run(plan, steps));
}

Plan Host::begin(uint32_t executors, uint32_t roots, std::span<const std::byte> call) {
  if (executors > room_) {
    shared_ = static_cast<std::byte*>(backend_->allocate(shared_bytes(executors)));
    room_ = executors;
  }
  backend_->zero(shared_, shared_bytes(executors));
  backend_->copy(shared_, call.data(), call.size());

  auto* const cells = reinterpret_cast<Frame**>(shared_ + sizeof(Outcome));
  auto* const returned = reinterpret_cast<Block**>(cells + size_t{executors} * kDequeCells);
  return {.executors = executors,
          .roots = roots,
          .slots = options_.slots,
          .slot_bytes = options_.slot_bytes,
          .deadline_ns = static_cast<uint64_t>(std::chrono::nanoseconds(options_.deadline).count()),
          .arena_bytes = options_.arena_bytes,
          .arena = arena_,
          .call = shared_,
          .status = reinterpret_cast<Status*>(shared_ + offsetof(Outcome, status)),
          .deque_ends = reinterpret_cast<uint32_t*>(returned + executors),
          .deque_cells = cells,
          .returned_blocks = returned};
}

void Host::end(const Plan& plan, std::span<std::byte> call, const std::string& program_report) {
  Outcome outcome;
  backend_->copy(&outcome, shared_, sizeof outcome);
  if (outcome.status.ending != Ending::kDone)
    throw DeviceError(describe(plan, outcome.status) + (program_report.empty() ? "" : "\n") + program_report);
  if (!program_report.empty()) throw DeviceError(program_report);
  std::memcpy(call.data(), static_cast<const std::byte*>(outcome.call), call.size());
}

}  // namespace headrace::async::detail
