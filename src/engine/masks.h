// The way by which a guide's token masks reach the engine's thread while it runs steps.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <utility>
#include <vector>

namespace headrace::llm {

using RequestId = uint64_t;

/// Bit i % 8 of byte i / 8 allows token i. Tokens past its end are not allowed.
using TokenMask = std::vector<uint8_t>;

/// Any thread may put a mask, and one takes them.
class MaskQueue {
 public:
  using Masks = std::vector<std::pair<RequestId, TokenMask>>;

  void put(RequestId id, TokenMask mask) {
    {
      const std::scoped_lock lock(mutex_);
      masks_.emplace_back(id, std::move(mask));
    }
    filled_.notify_one();
  }

  /// All that have come. If none has, it waits for at most `patience`.
  Masks take(std::chrono::microseconds patience = {}) {
    std::unique_lock lock(mutex_);
    if (patience.count() > 0) filled_.wait_for(lock, patience, [this] { return !masks_.empty(); });
    return std::exchange(masks_, {});
  }

  bool is_empty() const {
    const std::scoped_lock lock(mutex_);
    return masks_.empty();
  }

 private:
  mutable std::mutex mutex_;
  std::condition_variable filled_;
  Masks masks_;
};

}  // namespace headrace::llm
