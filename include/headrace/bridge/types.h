// The types that an operator is written with.
//
// The headers in this folder are the only public ones that include private ones, and need the CMake target
// headrace::internal for that. What they bring in may change in any release, except as the manual describes
// it.
#pragma once

#include "isa/layout.h"
#include "isa/matrix.h"
#include "isa/shape.h"
