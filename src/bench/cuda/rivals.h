// Other builds of the interpreter, which exist only to be measured against. Each function returns null if the
// buffers are not on a GPU.
#pragma once

#include <memory>

#include "runtime/device.h"

namespace headrace::bench {

/// Runs each product of one row with the RoPE, SwiGLU or sum after it as one µop, in a handler written for
/// that. The program has passed the checker, but the result of that rewriting cannot. Null if there is
/// nothing to fuse.
std::unique_ptr<Executable> load_hand_fused(const Program& program, const Bindings& bindings);

/// One warp decodes, allocates for and runs each memory µop before it looks at the next. The program has one
/// stream, and no tiles.
std::unique_ptr<Executable> load_single_loop(const Program& program, const Bindings& bindings);

}  // namespace headrace::bench
