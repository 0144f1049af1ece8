// The host's memory, as a device hands it out.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <filesystem>

namespace headrace::cpu {

/// What the process could still take: MemAvailable, or less if one of its control groups has a limit.
/// `root` is where /proc and /sys are found.
uint64_t available_memory(const std::filesystem::path& root = "/");

/// The account of one device's allocations.
class Heap {
 public:
  uint64_t allocated_bytes() const { return allocated_; }

  /// The system does not count pages that nobody has touched yet, so the heap counts them itself.
  uint64_t free_bytes() const;

 private:
  friend class Allocation;

  uint64_t capacity_ = available_memory();
  std::atomic<uint64_t> allocated_ = 0;
};

/// Zeroed bytes that start on a line. A large allocation takes no memory until it is touched.
class Allocation {
 public:
  /// Throws InputError if there is no room.
  Allocation(Heap& heap, uint64_t bytes);
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation();

  std::byte* data() const { return data_; }
  uint64_t bytes() const { return bytes_; }

 private:
  Heap& heap_;
  uint64_t bytes_;
  std::byte* data_ = nullptr;
  void* mapping_ = nullptr;  // null if `data_` is from operator new
};

/// Fills an even number of bytes with what is NaN as bf16 and as f32, and out of range as an index.
void poison(std::byte* first, uint64_t bytes);

}  // namespace headrace::cpu
