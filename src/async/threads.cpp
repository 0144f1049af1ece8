#include "async/threads.h"

#include <atomic>
#include <cstring>
#include <deque>

#include "runtime/cpu/memory.h"
#include "runtime/cpu_count.h"

namespace headrace::async::detail {
namespace {

class Threads final : public Backend {
 public:
  uint32_t default_executors() const override { return usable_cpus(); }
  void* allocate(size_t bytes) override { return owned_.emplace_back(heap_, bytes).data(); }
  void zero(void* data, size_t bytes) override { std::memset(data, 0, bytes); }

  void copy(void* to, const void* from, size_t bytes) override {
    if (bytes != 0) std::memcpy(to, from, bytes);
  }

  void run(const Plan& plan, Entry entry) override { const ExecutorThreads threads(plan, entry); }

 private:
  cpu::Heap heap_;
  std::deque<cpu::Allocation> owned_;
};

}  // namespace

ExecutorThreads::ExecutorThreads(const Plan& plan, Entry entry) {
  const size_t lines = size_t{plan.slots} * plan.slot_bytes / sizeof(Line);
  slots_.resize(plan.executors * lines);
  auto* const execute = reinterpret_cast<ThreadEntry*>(const_cast<void*>(entry));
  for (uint32_t index = 0; index < plan.executors; ++index)
    threads_.emplace_back(execute, plan, index, reinterpret_cast<std::byte*>(slots_.data() + index * lines));
}

void abandon(const Plan& plan) {
  Ending running = Ending::kRunning;
  std::atomic_ref(plan.status->ending).compare_exchange_strong(running, Ending::kAbandoned);
}

std::unique_ptr<Backend> open_threads() { return std::make_unique<Threads>(); }

}  // namespace headrace::async::detail
