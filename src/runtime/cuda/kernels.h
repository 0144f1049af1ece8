#pragma once

#include "isa/program.h"

namespace headrace::gpu {

/// The build of the interpreter that runs a valid program. Throws InputError if none has all of its handlers.
const void* kernel_for(const Program& program, bool traced);

}  // namespace headrace::gpu
