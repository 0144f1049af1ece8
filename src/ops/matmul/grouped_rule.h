// The checker's rule for a µop of a grouped product.
#pragma once

#include "check/rules.h"

namespace headrace::ops {

/// Each `group` rows have their own slab of the weights: `span` of their rows, or else of their columns. `x`
/// is the number of that input, and the weights follow it. Returns the µop's slot.
inline uint32_t match_slot(Fit& f, const auto& uop, uint32_t x, uint32_t group) {
  const uint32_t weights = x + 1, span = f.whole("span");
  const bool across = f.whole("across") != 0;
  f.row = f.has(x).row;
  const uint32_t slot = f.row / group, top = across ? 0 : slot * span, left = across ? slot * span : 0;
  f.expect(uint64_t{slot} * span <= UINT32_MAX, "its slab is past the end of the weights");
  f.col = f.has(weights).row - top;
  f.expect(f.row % group + uop.rows <= group, "its rows are of two slots");
  f.expect(f.has(weights).row >= top && (across || f.col + uop.cols <= span),
           "its weights are not of its rows' slot");
  f.needs(x, f.row, 0);
  f.field("k", uop.k, f.shape(x).cols);
  f.field("k", uop.k, across ? span : f.shape(weights).cols);
  f.attribute("gated", uop.gated);
  for (uint32_t input = weights; input <= weights + (uop.gated ? 1 : 0); ++input) {
    f.needs(input, top + f.col, left);
    f.expect(f.shape(input) == f.shape(weights), "the node's two weights differ in shape");
  }
  return slot;
}

}  // namespace headrace::ops
