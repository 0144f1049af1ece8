#pragma once

#include "headrace/async.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <memory>

#include "runtime/cuda/driver.h"

namespace headrace::bench {

using namespace async;

constexpr std::chrono::seconds kDeadline(1);

/// By the host's clock, so that launches and the wait for the result count on both sides.
double median_ms(auto run) {
  std::array<double, 5> times{};
  for (double& ms : times) {
    const auto begin = std::chrono::steady_clock::now();
    run();
    gpu::check(cudaDeviceSynchronize(), "while running");
    ms = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - begin).count();
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

inline cudaFuncAttributes attributes_of(const void* kernel) {
  cudaFuncAttributes attributes{};
  gpu::check(cudaFuncGetAttributes(&attributes, kernel), "to describe a kernel");
  return attributes;
}

/// An indirect call may reach any task of its file, so the executors have the registers of the greediest.
template <auto kTask>
int registers_of() {
  return attributes_of(async::detail::entry_of<async::detail::Root<kTask>>()).numRegs;
}

}  // namespace headrace::bench
