#pragma once

#include <filesystem>
#include <string>

#include "headrace/operator_library.h"
#include "isa/registry.h"
#include "support/devices.h"

namespace headrace {

/// The module of samples.h, which lies beside the program.
inline std::string samples_path() {
  return std::filesystem::read_symlink("/proc/self/exe").replace_filename("sample_operators.so");
}

class SampleTest : public DeviceTest {
 protected:
  void SetUp() override {
    graph::load_operators(samples_path());
    DeviceTest::SetUp();
    if (on_gpu() && operator_named("streams").library->kernels.empty())
      GTEST_SKIP() << "needs a build with HEADRACE_GPU_SAMPLES=ON";
  }
};

}  // namespace headrace
