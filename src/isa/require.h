// Checks that throw: `require` for the user's mistakes, `ensure` for ours.
#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <utility>

#include "headrace/error.h"

namespace headrace {

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> message, Args&&... args) {
  throw InputError(fmt::format(message, std::forward<Args>(args)...));
}

template <class... Args>
void require(bool condition, fmt::format_string<Args...> message, Args&&... args) {
  if (!condition) refuse(message, std::forward<Args>(args)...);
}

inline void ensure(bool condition, const char* invariant) {
  if (!condition) throw std::logic_error(fmt::format("internal error: expected that {}", invariant));
}

}  // namespace headrace
