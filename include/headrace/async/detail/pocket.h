// The few frames that an executor keeps in its own memory, which on a GPU is shared memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "headrace/async/detail/platform.h"

namespace headrace::async::detail {

class Pocket {
 public:
  /// The first gap that fits, or null.
  HEADRACE_ASYNC void* allocate(uint32_t bytes) {
    for (uint32_t offset = 0; offset + bytes <= sizeof data_; offset += kGranuleBytes) {
      if ((used_ & granules(offset, bytes)) != 0) continue;
      used_ |= granules(offset, bytes);
      return data_ + offset;
    }
    return nullptr;
  }

  HEADRACE_ASYNC bool holds(const void* address) const { return offset_of(address) < sizeof data_; }

  HEADRACE_ASYNC void free(const void* frame, uint32_t bytes) { used_ &= ~granules(offset_of(frame), bytes); }

 private:
  static constexpr uint32_t kGranuleBytes = 32;

  HEADRACE_ASYNC uintptr_t offset_of(const void* address) const {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(data_);
  }

  HEADRACE_ASYNC static uint32_t granules(uint32_t offset, uint32_t bytes) {
    const uint32_t count = (bytes + kGranuleBytes - 1) / kGranuleBytes;
    return ~0U >> (32 - count) << offset / kGranuleBytes;
  }

  uint32_t used_ = 0;  // a bit for each granule
  alignas(16) std::byte data_[32 * kGranuleBytes];
};

}  // namespace headrace::async::detail
