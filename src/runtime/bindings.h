// What both back ends check before they load a program.
#pragma once

#include "isa/machine.h"
#include "isa/program.h"
#include "runtime/device.h"

namespace headrace {

/// Throws InputError unless the program is valid, its slots and arena fit one core of the machine, and
/// each of its inputs and outputs has a buffer of the same layout or can be borrowed. How many cores it may
/// have is for the back end to say.
void check_loadable(const Program& program, const Bindings& bindings, const Machine& machine,
                    const LoadOptions& options);

/// Whether it is an input or an output that has no buffer.
bool is_borrowed(const TensorDecl& tensor, const Bindings& bindings);

}  // namespace headrace
