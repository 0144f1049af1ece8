// Functions of floats for both back ends. Division and square root are correctly rounded, as in IEEE 754.
//
// The GPU's own div.rn and sqrt.rn call a slow path, and a call costs the interpreter spills. So it refines
// an estimate in float64, where no float32 is subnormal and the final rounding is the only one that shows.
#pragma once

#include <cmath>

#include "headrace/operator.h"

#ifdef __CUDACC__
#include "ptx/matrix.cuh"
#endif

namespace headrace::general {

/// a / b, from an estimate of 1 / b that is right to 16 bits.
HEADRACE_PORTABLE float refine_quotient(double a, double b, double inverse) {
  const double estimate = a * inverse;
  inverse = fma(fma(-b, inverse, 1.0), inverse, inverse);
  const double near = a * inverse, refined = fma(fma(-near, b, a), inverse, near);
  // With a zero or an infinity the estimate is exact, and the correction NaN or a zero of the wrong sign.
  return static_cast<float>(fabs(refined) > 0 ? refined : estimate);
}

/// sqrt(x), from an estimate that is right to 21 bits and one of its reciprocal that is right to 18.
HEADRACE_PORTABLE float refine_root(double x, double estimate, double inverse) {
  const double near = fma(fma(-estimate, estimate, x), inverse / 2, estimate);
  const double refined = fma(fma(-near, near, x), inverse / 2, near);
  return static_cast<float>(refined > 0 ? refined : estimate);
}

#ifdef __CUDACC__
HEADRACE_HANDLER float quotient(float a, float b) {
  return refine_quotient(a, b, ptx::reciprocal(double{b}));
}
HEADRACE_HANDLER float root(float x) {
  const double estimate = ptx::sqrt(x);
  return refine_root(x, estimate, ptx::reciprocal(estimate));
}
#else
inline float quotient(float a, float b) { return a / b; }
inline float root(float x) { return std::sqrt(x); }
#endif

// These give NaN if either is.
HEADRACE_PORTABLE float maximum(float a, float b) { return a > b || a != a ? a : b; }
HEADRACE_PORTABLE float minimum(float a, float b) { return a < b || a != a ? a : b; }

}  // namespace headrace::general
