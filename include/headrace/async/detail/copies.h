// The awaiters of a slot's loads and stores. One that is refused ends the run, and never resumes its task.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "headrace/async/detail/executor.h"

namespace headrace::async::detail {

/// The copy engine reports no error: what it does with a bad address or size is undefined.
HEADRACE_ASYNC inline bool admit_copy(Executor& self, uint32_t slot, std::span<const std::byte> far,
                                      Site site) {
  const uint32_t room = self.slots().bytes();
  if (far.size() > room || (reinterpret_cast<uintptr_t>(far.data()) | far.size()) % 16 != 0) {
    self.watch().fault(Ending::kBadCopy, site, far.size(), reinterpret_cast<uintptr_t>(far.data()) % 16);
    return false;
  }
  if (self.slots().is_loading(slot)) self.watch().fault(Ending::kBusySlot, site, 0, 0);
  return !self.slots().is_loading(slot);
}

class [[nodiscard]] Load : Wait {
 public:
  HEADRACE_ASYNC Load(uint32_t slot, std::span<const std::byte> from, bool is_constant, Site where)
      : Wait{Obstacle::kLoad, where, &has_landed}, from_(from), slot_(slot), is_constant_(is_constant) {}
  Load(const Load&) = delete;

  HEADRACE_ASYNC ~Load() {
    if (is_under_way_) executor().slots().settle(slot_);
  }

  HEADRACE_ASYNC bool await_ready() const { return from_.empty(); }

  template <class Promise>
  HEADRACE_ASYNC void await_suspend(std::coroutine_handle<Promise> task) {
    Executor& self = executor();
    if (!admit_copy(self, slot_, from_, site)) return;
    if (!is_constant_) fence_for_copies();
    self.slots().start_load(slot_, from_.data(), from_.size());
    is_under_way_ = true;
    self.enqueue(task.promise(), this);
  }

  HEADRACE_ASYNC void await_resume() { is_under_way_ = false; }

 private:
  HEADRACE_ASYNC static bool has_landed(Wait& wait) {
    return executor().slots().has_landed(static_cast<Load&>(wait).slot_);
  }

  std::span<const std::byte> from_;
  uint32_t slot_;
  bool is_constant_, is_under_way_ = false;
};

class [[nodiscard]] Store : LaneWork {
 public:
  HEADRACE_ASYNC Store(uint32_t slot, std::span<std::byte> to, Site site)
      : LaneWork{&copy}, to_(to), site_(site), slot_(slot) {}

  HEADRACE_ASYNC bool await_ready() const { return to_.empty(); }

  template <class Promise>
  HEADRACE_ASYNC void await_suspend(std::coroutine_handle<Promise> task) {
    Executor& self = executor();
    if (admit_copy(self, slot_, to_, site_)) self.call_lanes(task.promise(), *this);
  }

  HEADRACE_ASYNC void await_resume() const {}

 private:
  HEADRACE_ASYNC static void copy(const LaneWork& work) {
    const auto& self = static_cast<const Store&>(work);
    store_by_lanes(self.to_.data(), executor().slots().data(self.slot_), self.to_.size());
  }

  std::span<std::byte> to_;
  Site site_;
  uint32_t slot_;
};

}  // namespace headrace::async::detail
