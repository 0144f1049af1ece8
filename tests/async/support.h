#pragma once

#include "headrace/async.h"

#include <gmock/gmock.h>
#include <rapidcheck.h>

#include <chrono>
#include <string>

namespace headrace::async {

using testing::HasSubstr;

/// On a GPU, several warps on each of many SMs.
constexpr uint32_t kManyExecutors = detail::kLanes == 1 ? 5 : 500;

/// For runs that can never finish.
constexpr std::chrono::milliseconds kShortDeadline(100);

/// The message of the error that `act` throws.
template <class Error = DeviceError>
std::string message_of(auto act) {
  try {
    act();
  } catch (const Error& error) {
    return error.what();
  }
  return "nothing was thrown";
}

}  // namespace headrace::async
