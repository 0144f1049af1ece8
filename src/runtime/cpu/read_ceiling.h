#pragma once

#include "runtime/cpu/memory.h"
#include "runtime/cpu/workers.h"

namespace headrace::cpu {

/// The best rate, in bytes a second, at which all threads together read a buffer too large for the caches.
double measure_read_rate(Heap& heap, Workers& workers);

}  // namespace headrace::cpu
