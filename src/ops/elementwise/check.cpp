#include "check/rules.h"
#include "ops/elementwise/op.h"

namespace headrace::ops {

void Elementwise::signature(Signature& s) const {
  if (variant == kCopy && out.dtype() == kI32) return s.maps(out, a, rows, cols, {kI32});
  if (variant == kCopy && has_fp8()) return s.maps(out, a, rows, cols, {kBf16, kF32, kFp8});
  s.maps(out, a, rows, cols);
  if (variant != kCopy) s.reads(b, kReal, rows, cols);
}

void Elementwise::matches(Fit& f) const {
  f.needs(0);
  if (variant != kCopy) f.needs_broadcast(1, rows);
}

}  // namespace headrace::ops
