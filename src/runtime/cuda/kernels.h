#pragma once

#include "isa/kernel.h"

namespace headrace {
struct Program;
}

namespace headrace::gpu {

/// Each is instantiated in a translation unit of its own, in kernels/.
template <class Build>
Kernel built_in_kernel();

/// Of the kernels that can run a valid program, the one with the fewest handlers. It is built in, or else
/// from the module of one of the program's operators. Throws InputError if there is none.
Kernel kernel_for(const Program& program, bool traced);

}  // namespace headrace::gpu
