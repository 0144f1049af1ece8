// An executor's buffers for bulk loads, and the state of their copies.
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

  HEADRACE_ASYNC bool any_loading() const { return loading_ != 0; }
  HEADRACE_ASYNC bool is_loading(uint32_t slot) const { return (loading_ >> slot & 1) != 0; }

  HEADRACE_ASYNC void start_load(uint32_t slot, const void* from, uint32_t bytes) {
    transfers_[slot].start(data(slot), from, bytes);
    loading_ |= 1U << slot;
  }

  HEADRACE_ASYNC bool has_landed(uint32_t slot) {
    if (is_loading(slot) && transfers_[slot].try_finish()) loading_ &= ~(1U << slot);
    return !is_loading(slot);
  }

  /// A copy cannot be called back, so its slot is not free until it lands. That depends on no other task.
  HEADRACE_ASYNC void settle(uint32_t slot) {
    while (!has_landed(slot)) nap();
  }

  HEADRACE_ASYNC void settle_all() {
    while (loading_ != 0) settle(std::countr_zero(loading_));
  }

 private:
  std::byte* data_;
  uint32_t bytes_;
  uint32_t free_, loading_ = 0;  // a bit for each slot
  Transfer transfers_[kMaxSlots];
};

}  // namespace headrace::async::detail
