#pragma once

#include <stdexcept>

namespace headrace {

/// The caller's file, option or request is at fault. The message names the cause.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A valid request failed while it ran: a stall, an index out of range, a driver error.
class DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace headrace
