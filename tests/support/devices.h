// A fixture that runs each test on every back end.
//
//   class Copies : public DeviceTest {};
//   HEADRACE_ON_EVERY_DEVICE(Copies);
//   TEST_P(Copies, KeepTheirOrder) { device().load(...); }
//
// `--gtest_filter='*/cuda'` then picks the tests that need a GPU.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <memory>
#include <string>
#include <string_view>

#include "headrace/error.h"
#include "runtime/cpu/device.h"
#include "runtime/open.h"

namespace headrace {

class DeviceTest : public testing::TestWithParam<std::string> {
 protected:
  static constexpr uint32_t kCpuThreads = 2;
  static constexpr uint32_t kAdversarialSms = 5;

  void SetUp() override {
    if (GetParam() == "cpu") {
      device_ = open_cpu_device(kCpuThreads);
    } else if (GetParam() == "adversarial") {
      // The seed is fixed unless --gtest_random_seed gives one.
      device_ = open_adversarial_device(Machine::hopper(kAdversarialSms), GTEST_FLAG_GET(random_seed));
    } else {
      open_card();
    }
  }

  Device& device() { return *device_; }
  static bool on_gpu() { return GetParam() == "cuda"; }

 private:
  void open_card() {
    try {
      device_ = open_device("cuda", 0).device;
    } catch (const InputError& error) {
      const char* required = std::getenv("HEADRACE_REQUIRE_GPU");  // NOLINT(concurrency-mt-unsafe): no writer
      if (required != nullptr && std::string_view(required) == "1") {
        FAIL() << "HEADRACE_REQUIRE_GPU=1, but " << error.what();
      }
      GTEST_SKIP() << "needs a Hopper card: " << error.what();
    }
  }

  std::unique_ptr<Device> device_;
};

}  // namespace headrace

#define HEADRACE_ON_EVERY_DEVICE(Suite)                                            \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values("cpu", "adversarial", "cuda"), \
                           [](const auto& test) { return test.param; })
