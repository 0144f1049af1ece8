// Macro-op fusion.
#pragma once

#include <span>

#include "isa/uop.h"

namespace headrace::gpu {

/// Joins µops of a compute section into the runs that ops/epilogue.h lists. Every place gets the values that
/// it would have had.
void fuse_small_uops(std::span<Uop> section);

}  // namespace headrace::gpu
