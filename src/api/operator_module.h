// The entry points of a module of operators. cmake/operators.cmake includes this once, after their headers
// and the definitions of HEADRACE_LIBRARY and HEADRACE_OPERATORS.
#pragma once

#include "compiler/fingerprint.h"
#include "ops/describe.h"

namespace headrace {

// In operator_kernel.cuh.
template <bool kTraced, bool kWide>
Kernel module_kernel();

}  // namespace headrace

// NOLINTBEGIN(misc-definitions-in-headers)

/// All else may differ between two builds of Headrace, so this is asked first, and must stay as it is.
extern "C" [[gnu::visibility("default")]] const char* headrace_fingerprint() {
  return headrace::kSourceFingerprint;
}

extern "C" [[gnu::visibility("default")]] void headrace_describe(headrace::OperatorLibrary* library) {
  *library = headrace::ops::describe(HEADRACE_LIBRARY, headrace::ops::OperatorList<HEADRACE_OPERATORS>{});
#ifdef HEADRACE_HAS_KERNELS
  library->kernels = {headrace::module_kernel<false, false>(), headrace::module_kernel<false, true>(),
                      headrace::module_kernel<true, false>(), headrace::module_kernel<true, true>()};
#endif
}

// NOLINTEND(misc-definitions-in-headers)
