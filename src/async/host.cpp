#include <algorithm>
#include <cstring>
#include <utility>

#include "async/report.h"
#include "headrace/async/detail/backend.h"
#include "headrace/error.h"
#include "isa/require.h"

namespace headrace::async::detail {
namespace {

constexpr uint32_t kMaxExecutors = 4096;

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
