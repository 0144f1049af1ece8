#include "check/rules.h"
#include "ops/sum/op.h"

namespace headrace::ops {

void Sum::signature(Signature& s) const {
  s.size(terms, kSumMaxTerms);
  s.maps(out, a, rows, cols);
  for (uint32_t i = 1; i < terms; ++i) s.reads(term(i), kReal, rows, cols);
}

void Sum::matches(Fit& fit) const {
  for (uint32_t i = 0; i < terms; ++i) fit.needs(i);
}

}  // namespace headrace::ops
