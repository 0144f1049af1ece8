#include "runtime/cpu/memory.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "headrace/error.h"

namespace headrace::cpu {
namespace {

class AvailableMemory : public testing::Test {
 protected:
  void SetUp() override {
    put("proc/meminfo", "MemTotal: 9000 kB\nMemFree: 1000 kB\nMemAvailable: 4000 kB\n");
  }
  void TearDown() override { std::filesystem::remove_all(root_); }

  void put(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name) << text;
  }

  std::filesystem::path root_ = testing::TempDir() + "headrace-memory-" + std::to_string(getpid());
};

TEST_F(AvailableMemory, IsTheSystemsWhereNoGroupHasALimit) {
  put("proc/self/cgroup", "0::/job\n");
  put("sys/fs/cgroup/job/memory.max", "max\n");
  EXPECT_EQ(available_memory(root_), 4000 * 1024);
}

TEST_F(AvailableMemory, HonoursTheTightestGroupAndCountsItsCachedFilesAsFree) {
  put("proc/self/cgroup", "0::/pod/job\n");
  put("sys/fs/cgroup/pod/job/memory.max", "9000\n");
  put("sys/fs/cgroup/pod/memory.max", "5000\n");
  put("sys/fs/cgroup/pod/memory.current", "3000\n");
  put("sys/fs/cgroup/pod/memory.stat", "anon 2300\ninactive_file 500\nactive_file 200\n");
  EXPECT_EQ(available_memory(root_), 2700);
}

TEST_F(AvailableMemory, ReadsVersionOneInAContainerThatSeesOnlyItsOwnGroup) {
  put("proc/self/cgroup", "5:cpu:/docker/abc\n4:memory:/docker/abc\n");
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  put("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n");
  EXPECT_EQ(available_memory(root_), 4000);
}

TEST(Allocation, TakesNoMemoryUntilItIsTouchedButIsCounted) {
  constexpr uint64_t kBytes = 64 << 20;
  Heap heap;
  {
    const Allocation memory(heap, kBytes);
    std::vector<unsigned char> resident(kBytes / sysconf(_SC_PAGESIZE));
    ASSERT_EQ(mincore(memory.data(), kBytes, resident.data()), 0);
    EXPECT_EQ(std::ranges::count(resident, 1), 0);
    EXPECT_EQ(memory.data()[kBytes - 1], std::byte{0});
    EXPECT_EQ(heap.allocated_bytes(), kBytes);
  }
  EXPECT_EQ(heap.allocated_bytes(), 0);
}

TEST(Allocation, IsRefusedWhereThereIsNoRoom) {
  Heap heap;
  EXPECT_THROW(Allocation(heap, heap.free_bytes() * 2), InputError);
  EXPECT_EQ(heap.allocated_bytes(), 0);
}

}  // namespace
}  // namespace headrace::cpu
