// Frames, in blocks of a power of two. An executor cuts them from the run's arena, and then reuses its own.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "headrace/async/detail/platform.h"

namespace headrace::async::detail {

/// The header before a frame.
struct alignas(16) Block {
  Block* next;
  uint32_t home;  // the executor that cut it
  uint32_t log_bytes;
};

class Arena {
 public:
  /// Null if there is no room.
  HEADRACE_ASYNC void* allocate(const Plan& plan, uint32_t self, uint32_t bytes) {
    const auto log_bytes = static_cast<uint32_t>(std::bit_width(bytes + uint32_t{sizeof(Block)} - 1));
    Block*& first = free_[log_bytes];
    if (first == nullptr) return refill(plan, self, log_bytes);
    return std::exchange(first, first->next) + 1;
  }

  /// A stolen task's block goes home. Otherwise the thieves would hoard all that a spawner cuts.
  HEADRACE_ASYNC void free(const Plan& plan, uint32_t self, void* frame) {
    Block* const block = static_cast<Block*>(frame) - 1;
    if (block->home == self) return keep(block);
    const Atomic<Block*> returned(plan.returned_blocks[block->home]);
    Block* first = returned.load(kRelaxed);
    do {
      block->next = first;
    } while (!returned.compare_exchange_weak(first, block, kRelease, kRelaxed));
  }

 private:
  HEADRACE_ASYNC void keep(Block* block) { block->next = std::exchange(free_[block->log_bytes], block); }

  [[gnu::noinline]] HEADRACE_ASYNC void* refill(const Plan& plan, uint32_t self, uint32_t log_bytes) {
    // Acquires from free(). The whole list is taken at once, so no block can leave it and come back unseen.
    if (const Atomic<Block*> returned(plan.returned_blocks[self]); returned.load(kRelaxed) != nullptr) {
      for (Block* block = returned.exchange(nullptr, kAcquire); block != nullptr;)
        keep(std::exchange(block, block->next));
    }
    if (Block*& first = free_[log_bytes]; first != nullptr) return std::exchange(first, first->next) + 1;

    const uint64_t bytes = uint64_t{1} << log_bytes;
    const uint64_t offset = Atomic<uint64_t>(plan.status->arena_used).fetch_add(bytes, kRelaxed);
    if (offset + bytes > plan.arena_bytes) return nullptr;
    auto* const block = reinterpret_cast<Block*>(plan.arena + offset);
    *block = {.home = self, .log_bytes = log_bytes};
    return block + 1;
  }

  Block* free_[33] = {};  // by log_bytes
};

}  // namespace headrace::async::detail
