// An executor's buffers for bulk copies, and the state of those.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "headrace/async/detail/platform.h"

namespace headrace::async::detail {

class Slots {
 public:
  HEADRACE_ASYNC Slots(std::byte* data, uint32_t count, uint32_t bytes)
      : data_(data), bytes_(bytes), free_((1U << count) - 1) {
    for (uint32_t slot = 0; slot < count; ++slot) transfers_[slot].init();
  }

  HEADRACE_ASYNC std::byte* data(uint32_t slot) const { return data_ + size_t{slot} * bytes_; }
  HEADRACE_ASYNC uint32_t bytes() const { return bytes_; }

  HEADRACE_ASYNC bool has_free() const { return free_ != 0; }
  HEADRACE_ASYNC uint32_t take() {
    const uint32_t slot = std::countr_zero(free_);
    free_ &= free_ - 1;
    return slot;
  }
  HEADRACE_ASYNC void give_back(uint32_t slot) { free_ |= 1U << slot; }

  HEADRACE_ASYNC bool any_busy() const { return busy_ != 0; }
  HEADRACE_ASYNC bool is_busy(uint32_t slot) const { return (busy_ >> slot & 1) != 0; }

  /// The caller starts one copy with the result.
  HEADRACE_ASYNC Transfer& begin_copy(uint32_t slot) {
    busy_ |= 1U << slot;
    return transfers_[slot];
  }

  HEADRACE_ASYNC bool has_landed(uint32_t slot) {
    if (is_busy(slot) && transfers_[slot].try_finish()) busy_ &= ~(1U << slot);
    return !is_busy(slot);
  }

  /// A copy cannot be called back, so its slot is not free until it lands. That depends on no other task.
  HEADRACE_ASYNC void settle(uint32_t slot) {
    while (!has_landed(slot)) nap();
  }

  HEADRACE_ASYNC void settle_all() {
    while (busy_ != 0) settle(std::countr_zero(busy_));
  }

 private:
  std::byte* data_;
  uint32_t bytes_;
  uint32_t free_, busy_ = 0;  // a bit for each slot
  Transfer transfers_[kMaxSlots];
};

}  // namespace headrace::async::detail
