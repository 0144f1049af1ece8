#pragma once

#include <vector>

#include "headrace/async/detail/backend.h"
#include "runtime/cuda/driver.h"

namespace headrace::async::detail {

class Warps final : public Backend {
 public:
  explicit Warps(int ordinal) : card_(ordinal) {}

  gpu::Card& card() { return card_; }

  uint32_t default_executors() const override { return kMaxWarps / 2 * card_.machine().cores; }
  void* allocate(size_t bytes) override;
  void zero(void* data, size_t bytes) override;
  void copy(void* to, const void* from, size_t bytes) override;
  void run(const Plan& plan, Entry entry) override;

 private:
  gpu::Card card_;
  std::vector<gpu::Allocation> owned_;
};

}  // namespace headrace::async::detail
