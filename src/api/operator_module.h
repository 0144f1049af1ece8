// The entry points of a module of operators. cmake/operators.cmake includes this once, after their headers
// and the definitions of HEADRACE_LIBRARY and HEADRACE_OPERATORS.
#pragma once

#include "compiler/fingerprint.h"
#include "ops/describe.h"

namespace headrace {

// In operator_kernel.cuh.
template <bool kTraced>
void add_module_kernels(std::vector<Kernel>& kernels);

}  // namespace headrace

// NOLINTBEGIN(misc-definitions-in-headers)

/// All else may differ between two builds of Headrace, so this is asked first, and must stay as it is.
extern "C" [[gnu::visibility("default")]] const char* headrace_fingerprint() {
  return headrace::kSourceFingerprint;
}

extern "C" [[gnu::visibility("default")]] void headrace_describe(headrace::OperatorLibrary* library) {
  *library = headrace::ops::describe(HEADRACE_LIBRARY, headrace::ops::OperatorList<HEADRACE_OPERATORS>{});
#ifdef HEADRACE_HAS_KERNELS
  headrace::add_module_kernels<false>(library->kernels);
  headrace::add_module_kernels<true>(library->kernels);
#endif
}

// NOLINTEND(misc-definitions-in-headers)
