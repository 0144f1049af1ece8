// A text program on a device, with a buffer for each input and output.
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/device.h"

namespace headrace {

using Values = std::vector<float>;

/// first, first + 1, ...
Values ramp(size_t count, float first = 0);

/// Puts the version line in front.
Program program_of(std::string_view body);

struct RigOptions {
  std::chrono::milliseconds deadline = std::chrono::seconds(10);
  Residence outputs = Residence::kDevice;
  uint32_t trace_events = 0;
};

class Rig {
 public:
  Rig(Device& device, const Program& program, const RigOptions& options = {});
  Rig(Device& device, std::string_view body, const RigOptions& options = {})
      : Rig(device, program_of(body), options) {}

  Executable* operator->() { return executable_.get(); }
  Buffer& buffer(std::string_view name);

  /// Whole rows, converted to and from the tensor's type. Tests use small integers, which every type
  /// holds exactly.
  void write(std::string_view name, const Values& values, uint64_t first_row = 0);
  Values read(std::string_view name, uint64_t first_row, uint64_t rows);
  Values read(std::string_view name) { return read(name, 0, buffer(name).layout().total_rows()); }

  /// Runs steps that should fail, and returns the report.
  std::string failure(uint32_t steps = 1);

 private:
  Bindings bindings_;
  std::unique_ptr<Executable> executable_;
};

}  // namespace headrace
