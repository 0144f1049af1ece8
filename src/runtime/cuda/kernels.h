#pragma once

#include <vector>

#include "isa/kernel.h"

namespace headrace {
struct Program;
}

namespace headrace::gpu {

// Each is a translation unit in kernels/.
std::vector<Kernel> decode_kernels();
std::vector<Kernel> wide_kernels();
std::vector<Kernel> traced_wide_kernels();

/// Of the kernels that can run a valid program, the one with the fewest handlers. It is built in, or else
/// from the module of one of the program's operators. Throws InputError if there is none.
Kernel kernel_for(const Program& program, bool traced);

}  // namespace headrace::gpu
