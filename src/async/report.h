#pragma once

#include <string>

#include "headrace/async/detail/run.h"

namespace headrace::async::detail {

/// A few lines for a person: why a run ended early, and what its tasks were waiting for.
std::string describe(const Plan& plan, const Status& status);

}  // namespace headrace::async::detail
