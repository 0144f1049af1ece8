#pragma once

#include "trace/recording.h"

namespace headrace::trace {

/// A step of 3.6 µs with made-up times, in which a memory serves a tile in 100 ns. Core 0 streams four
/// tiles through two slots into `h`, and core 1 doubles that into `y`. The clock starts at `epoch`.
Recording synthetic(uint32_t epoch = 0);

}  // namespace headrace::trace
