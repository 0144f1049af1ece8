#pragma once

#include <string>

#include "trace/timeline.h"

namespace headrace::trace {

/// An SVG of the compute streams during `window`, under memory's load and the critical path.
/// Throws InputError if no part of the step is in the window.
std::string draw(const Timeline& timeline, Interval window);

}  // namespace headrace::trace
