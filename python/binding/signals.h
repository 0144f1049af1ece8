#pragma once

#include <nanobind/nanobind.h>

#include <chrono>

namespace headrace::python {

/// For long work on a Python thread that has released the GIL. Runs Python's signal handlers, and throws what
/// they raise, such as KeyboardInterrupt.
inline void check_signals() {
  // Taking the GIL from a busy thread costs 5 ms.
  constexpr std::chrono::milliseconds kPeriod{50};
  thread_local auto latest = std::chrono::steady_clock::now();
  if (std::chrono::steady_clock::now() - latest < kPeriod) return;
  const nanobind::gil_scoped_acquire locked;
  latest = std::chrono::steady_clock::now();
  if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
}

}  // namespace headrace::python
