#include "runtime/cpu/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <new>
#include <optional>
#include <string>
#include <string_view>

#include "isa/machine.h"
#include "isa/require.h"
#include "isa/scalar.h"
#include "runtime/cpu_count.h"

namespace headrace::cpu {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kHugePageBytes = 2 << 20;
constexpr uint64_t kLeastMappedBytes = 256 << 10;
constexpr std::align_val_t kAlignment{kLineBytes};

/// The number that follows the word `key` in a file, or that starts the file if there is no key.
std::optional<uint64_t> number_in(const fs::path& path, std::string_view key = {}) {
  std::ifstream file(path);
  std::string word;
  while (word != key && file >> word) {
  }
  uint64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

/// Where one version of control groups keeps its figures.
struct CgroupFiles {
  std::string_view limit, usage, active_cache, inactive_cache;
};

constexpr CgroupFiles kCgroupVersions[] = {
    {"memory.max", "memory.current", "active_file", "inactive_file"},
    {"memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file", "total_inactive_file"},
};

/// Usage includes cached files, such as a mapped checkpoint, which the kernel drops before it refuses.
uint64_t room_in(const fs::path& group, const CgroupFiles& files) {
  const auto limit = number_in(group / files.limit);
  if (!limit) return UINT64_MAX;
  const uint64_t usage = number_in(group / files.usage).value_or(0);
  const uint64_t cache = number_in(group / "memory.stat", files.active_cache).value_or(0) +
                         number_in(group / "memory.stat", files.inactive_cache).value_or(0);
  return *limit - std::min(*limit, usage - std::min(usage, cache));
}

}  // namespace

uint64_t available_memory(const fs::path& root) {
  const auto physical = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  uint64_t room = number_in(root / "proc/meminfo", "MemAvailable:").value_or(physical / 1024) * 1024;

  for (const fs::path& group : control_groups(root, "memory")) {
    for (const CgroupFiles& files : kCgroupVersions) room = std::min(room, room_in(group, files));
  }
  return room;
}

uint64_t Heap::free_bytes() const {
  return std::min(available_memory(), capacity_ - std::min(capacity_, allocated_bytes()));
}

Allocation::Allocation(Heap& heap, uint64_t bytes) : heap_(heap), bytes_(bytes) {
  if (bytes < kLeastMappedBytes) {
    data_ = static_cast<std::byte*>(operator new(bytes, kAlignment));
    std::memset(data_, 0, bytes);
  } else {
    const uint64_t room = heap.free_bytes();
    require(bytes <= room, "cannot allocate {} bytes: the cpu device has {} free", bytes, room);
    // The spare address space lets the data start on a huge page, which saves a stream most of its TLB
    // misses.
    void* mapping =
        mmap(nullptr, bytes + kHugePageBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(mapping != MAP_FAILED, "cannot allocate {} bytes: the system refused to map them", bytes);
    mapping_ = mapping;
    data_ = static_cast<std::byte*>(mapping) + -reinterpret_cast<uintptr_t>(mapping) % kHugePageBytes;
    madvise(data_, bytes / kHugePageBytes * kHugePageBytes, MADV_HUGEPAGE);  // only a hint
  }
  heap_.allocated_ += bytes_;
}

Allocation::~Allocation() {
  if (mapping_ != nullptr) {
    munmap(mapping_, bytes_ + kHugePageBytes);
  } else {
    operator delete(data_, kAlignment);
  }
  heap_.allocated_ -= bytes_;
}

void poison(std::byte* first, uint64_t bytes) {
  constexpr uint16_t kNan = 0x7FC1;
  for (uint64_t at = 0; at < bytes; at += sizeof kNan) std::memcpy(first + at, &kNan, sizeof kNan);
}

}  // namespace headrace::cpu
