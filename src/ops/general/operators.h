// The built-in registered operators. Each has one handler, for both back ends.
#pragma once

#include "ops/general/binary.h"
#include "ops/general/layer_norm.h"
#include "ops/general/reduce.h"
#include "ops/general/transpose.h"
#include "ops/general/unary.h"

#define HEADRACE_GENERAL_OPERATORS                                                           \
  headrace::general::Unary, headrace::general::Binary, headrace::general::Affine,            \
      headrace::general::LayerNorm, headrace::general::Reduce, headrace::general::Transpose, \
      headrace::general::Scalar
