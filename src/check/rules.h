// What an operator's check.cpp includes, to give its µop's signature and the checker's rules for it.
//
// Rules are written from the definition in the operator's op.h, and share nothing with the lowering in its
// op.cpp. A rule must account for each input and each attribute of the node. So one that has fallen behind
// its operator refuses programs, and never passes a wrong one.
#pragma once

#include <algorithm>

#include "check/fit.h"
#include "check/tiles.h"
#include "isa/limits.h"
#include "isa/operands.h"
#include "isa/require.h"

namespace headrace::ops {

using check::Fit, check::Range, check::Taker, check::Term;
using enum DType;

constexpr Signature::Types kReal = Signature::kReal;

}  // namespace headrace::ops
