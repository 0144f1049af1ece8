#pragma once

#include <memory>

#include "runtime/device.h"

namespace headrace {

/// Throws InputError, with the reason, if there is no usable Hopper card with this number.
std::unique_ptr<Device> open_cuda_device(int ordinal);

/// The number of CUDA cards of any kind. Throws InputError, with the reason, if there are none.
int count_cuda_devices();

}  // namespace headrace
