#include "runtime/cuda/turn.h"

#include <map>

namespace headrace::gpu {

struct Turn::Latest {
  std::mutex mutex;
  unsigned long long stream_id = 0;
  std::weak_ptr<Event> event;
};

Turn::Latest& Turn::latest_on(const Card& card) {
  static std::mutex mutex;
  static std::map<int, Latest> by_ordinal;
  const std::scoped_lock lock(mutex);
  return by_ordinal[card.ordinal()];
}

Turn::Turn(const Card& card, cudaStream_t stream)
    : latest_(latest_on(card)), lock_(latest_.mutex), stream_(stream) {
  check(cudaStreamGetId(stream, &stream_id_), "to examine the stream");
  if (stream_id_ == latest_.stream_id) return;
  if (const auto event = latest_.event.lock())
    check(cudaStreamWaitEvent(stream, event->get()), "to order two streams");
}

void Turn::end(const std::shared_ptr<Event>& event) {
  check(cudaEventRecord(event->get(), stream_), "to record a launch");
  latest_.stream_id = stream_id_;
  latest_.event = event;
}

}  // namespace headrace::gpu
