// Moving data between global memory and an executor's slots, which on a GPU are in shared memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>
#include <utility>

#include "headrace/async/detail/copies.h"

namespace headrace::async {

/// One of this executor's slots, until it is destroyed. It must not reach a task that is spawned.
///
/// What it loads or stores starts on 16 bytes, is a multiple of 16 bytes long, and fits. Any other copy, or
/// one while another is under way, ends the run with a report.
class HEADRACE_RELOCATABLE Slot {
 public:
  /// Awaiting it gives a Slot, as soon as one is free.
  HEADRACE_ASYNC static auto acquire(detail::Site site = detail::Site::current()) { return Acquiring(site); }

  HEADRACE_ASYNC Slot(Slot&& other) noexcept : number_(std::exchange(other.number_, kMoved)) {}

  HEADRACE_ASYNC ~Slot() {
    if (number_ != kMoved) detail::executor().slots().give_back(number_);
  }

  template <class T>
  HEADRACE_ASYNC T* data() const {
    return reinterpret_cast<T*>(detail::executor().slots().data(number_));
  }

  /// Awaiting it has the copy engine fill the slot from its start, while other tasks run.
  template <class T>
  HEADRACE_ASYNC detail::Copy load(std::span<T> from, detail::Site site = detail::Site::current()) {
    return {detail::Copy::Kind::kLoad, number_, from, site};
  }

  /// Likewise for data that nothing writes during the run. It needs no fence, which would make the warp wait
  /// for all its stores.
  template <class T>
  HEADRACE_ASYNC detail::Copy load_constant(std::span<T> from, detail::Site site = detail::Site::current()) {
    return {detail::Copy::Kind::kLoadConstant, number_, from, site};
  }

  /// Awaiting it has the copy engine store the start of the slot, while other tasks have one turn each. A
  /// later signal or send publishes the bytes.
  template <class T>
    requires(!std::is_const_v<T>)
  HEADRACE_ASYNC detail::Copy store(std::span<T> to, detail::Site site = detail::Site::current()) const {
    return {detail::Copy::Kind::kStore, number_, to, site};
  }

 private:
  static constexpr uint32_t kMoved = detail::kMaxSlots;

  struct Acquiring : detail::Polled<Acquiring> {
    HEADRACE_ASYNC explicit Acquiring(detail::Site where) : Polled(detail::WaitReason::kSlot, where) {}
    HEADRACE_ASYNC bool poll() const { return detail::executor().slots().has_free(); }
    HEADRACE_ASYNC Slot await_resume() const { return Slot(detail::executor().slots().take()); }
  };

  HEADRACE_ASYNC explicit Slot(uint32_t number) : number_(number) {}

  uint32_t number_;
};

}  // namespace headrace::async
