#pragma once

#include <memory>
#include <mutex>

#include "runtime/cuda/driver.h"

namespace headrace::gpu {

/// Keeps the launches on a card in the order of their calls, even if they use different CUDA streams.
class Turn {
 public:
  /// Makes `stream` wait for the card's previous launch, and holds the card's lock until destroyed.
  Turn(const Card& card, cudaStream_t stream);

  /// Records `event` after this launch. The event's owner must wait for it before destroying it.
  void end(const std::shared_ptr<Event>& event);

 private:
  struct Latest;
  static Latest& latest_on(const Card& card);

  Latest& latest_;
  std::scoped_lock<std::mutex> lock_;
  cudaStream_t stream_;
  unsigned long long stream_id_ = 0;  // a handle may be used again for another stream, but not an id
};

}  // namespace headrace::gpu
