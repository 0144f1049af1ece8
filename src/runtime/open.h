// Choosing a device.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "runtime/device.h"

namespace headrace {

struct OpenedDevice {
  std::unique_ptr<Device> device;
  std::string passed_over;  // why "auto" found no usable GPU; otherwise empty
};

/// `id` is "auto", "cpu", "cuda" or "cuda:N". `threads` is for the CPU, and 0 means one for each core
/// that the process may use. Throws InputError, saying what was found and what is needed.
OpenedDevice open_device(std::string_view id, uint32_t threads);

}  // namespace headrace
