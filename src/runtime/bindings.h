// What both back ends check before they load a program.
#pragma once

#include "isa/machine.h"
#include "isa/program.h"
#include "runtime/device.h"

namespace headrace {

/// Throws InputError unless the program is valid, its slots and arena fit one core, and each input and output
/// has a buffer of the same layout or may be external. The back end checks the number of cores.
void check_loadable(const Program& program, const Bindings& bindings, const Machine& machine,
                    const LoadOptions& options);

/// Whether the tensor is an input or output with no binding, whose memory the caller passes at each launch.
bool is_external(const TensorDecl& tensor, const Bindings& bindings);

}  // namespace headrace
