// The entry points of a module of operators. cmake/operators.cmake includes this once, after their headers
// and the definitions of HEADRACE_LIBRARY and HEADRACE_OPERATORS.
#pragma once

#include "compiler/fingerprint.h"
#include "isa/describe.h"

namespace headrace {

// In operator_kernel.cuh.
template <bool kTraced>
const void* module_kernel();
bool module_has_gpu_handler(uint8_t opcode);

}  // namespace headrace

// NOLINTBEGIN(misc-definitions-in-headers)

/// All else may differ between two builds of Headrace, so this is asked first, and must stay as it is.
extern "C" [[gnu::visibility("default")]] const char* headrace_fingerprint() {
  return headrace::kSourceFingerprint;
}

extern "C" [[gnu::visibility("default")]] void headrace_describe(headrace::OperatorLibrary* library) {
  *library = headrace::describe_library<HEADRACE_OPERATORS>(HEADRACE_LIBRARY);
#ifdef HEADRACE_HAS_KERNELS
  library->kernel = [](bool traced) {
    return traced ? headrace::module_kernel<true>() : headrace::module_kernel<false>();
  };
  library->has_gpu_handler = headrace::module_has_gpu_handler;
#endif
}

// NOLINTEND(misc-definitions-in-headers)
