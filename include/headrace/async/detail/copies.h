// The awaiter of a slot's load or store. One that is refused ends the run, and never resumes its task.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include "headrace/async/detail/executor.h"

namespace headrace::async::detail {

class [[nodiscard]] Copy : Wait {
 public:
  enum class Kind : uint8_t { kLoad, kLoadConstant, kStore };

  /// `far` is the end in global memory.
  template <class T>
  HEADRACE_ASYNC Copy(Kind kind, uint32_t slot, std::span<T> far, Site where)
      : Wait{WaitReason::kCopy, where, &has_landed},
        far_(const_cast<std::remove_const_t<T>*>(far.data())),  // only a store writes to it
        bytes_(far.size_bytes()),
        slot_(slot),
        kind_(kind) {}
  Copy(const Copy&) = delete;

  HEADRACE_ASYNC ~Copy() {
    if (is_under_way_) executor().slots().settle(slot_);
  }

  HEADRACE_ASYNC bool await_ready() const { return bytes_ == 0; }

  template <class Promise>
  HEADRACE_ASYNC void await_suspend(std::coroutine_handle<Promise> task) {
    Executor& self = executor();
    if (!is_admitted(self)) return;
    if (kind_ != Kind::kLoadConstant) fence_for_copies();
    Transfer& transfer = self.slots().begin_copy(slot_);
    if (kind_ == Kind::kStore) {
      transfer.store(far_, self.slots().data(slot_), bytes_);
    } else {
      transfer.load(self.slots().data(slot_), far_, bytes_);
    }
    is_under_way_ = true;
    self.enqueue(task.promise(), this);
  }

  HEADRACE_ASYNC void await_resume() { is_under_way_ = false; }

 private:
  /// The copy engine reports no error: what it does with a bad address or size is undefined.
  HEADRACE_ASYNC bool is_admitted(Executor& self) const {
    const uintptr_t misalignment = reinterpret_cast<uintptr_t>(far_) % 16;
    if (bytes_ > self.slots().bytes() || bytes_ % 16 != 0 || misalignment != 0) {
      self.watch().fault(Ending::kBadCopy, site, bytes_, misalignment);
      return false;
    }
    if (self.slots().is_busy(slot_)) self.watch().fault(Ending::kBusySlot, site, 0, 0);
    return !self.slots().is_busy(slot_);
  }

  HEADRACE_ASYNC static bool has_landed(Wait& wait) {
    return executor().slots().has_landed(static_cast<Copy&>(wait).slot_);
  }

  void* far_;
  size_t bytes_;
  uint32_t slot_;
  Kind kind_;
  bool is_under_way_ = false;
};

}  // namespace headrace::async::detail
