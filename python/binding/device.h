#pragma once

#include <memory>
#include <string>

#include "job.h"
#include "runtime/device.h"

namespace headrace::python {

/// A job shares the device, so that it outlives the job's buffers.
struct DeviceHandle {
  std::shared_ptr<Device> device;
  std::string passed_over;
};

}  // namespace headrace::python
