// Functions of floats for both back ends. On the GPU the exact ones would call a slow path.
#pragma once

#include <cmath>

#include "headrace/operator.h"

#ifdef __CUDACC__
#include "ptx/matrix.cuh"
#endif

namespace headrace::general {

#ifdef __CUDACC__
HEADRACE_HANDLER float quotient(float a, float b) { return ptx::quotient(a, b); }
HEADRACE_HANDLER float root(float x) { return ptx::sqrt(x); }
#else
inline float quotient(float a, float b) { return a / b; }
inline float root(float x) { return std::sqrt(x); }
#endif

// These give NaN if either is.
HEADRACE_PORTABLE float maximum(float a, float b) { return a > b || a != a ? a : b; }
HEADRACE_PORTABLE float minimum(float a, float b) { return a < b || a != a ? a : b; }

}  // namespace headrace::general
