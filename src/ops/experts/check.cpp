#include "check/rules.h"
#include "ops/experts/op.h"
#include "ops/matvec/op.h"

namespace headrace::ops {

void Route::signature(Signature& s) const {
  const bool chooses = variant == kChoose;
  s.size(rows, chooses ? kMaxRows : kMatvecMaxRows);
  s.size(experts, kRouteMaxExperts);
  if (!chooses) s.size(slots, experts);
  s.size(top, chooses ? std::min(experts, kChooseMaxTop) : experts);
  s.writes(out, {kF32, kI32}, lists() && !chooses ? 1 : rows, chooses ? top : slots);
  s.reads(logits, {kF32}, rows, experts);
  s.scratch(scratch, route_scratch_bytes(chooses ? kComputeWarps : rows, experts));
}

void Route::matches(Fit& f) const {
  f.needs(0, f.row, 0);
  f.field("experts", experts, f.shape(0).cols);
  if (variant == kRoute) f.attribute("slots", slots);
  f.attribute("top", top);
  f.attribute("normalises", normalises);
  if (variant == kChoose || (slots == experts && !lists())) return;
  // The slots depend on every row.
  f.needs(0, 0, 0);
  f.field("rows", rows, f.shape(0).rows);
}

void Weigh::signature(Signature& s) const {
  s.maps(out, a, rows, cols);
  s.size(cols, kMaxCols, 8);
  s.size(span, kMaxCols, 8);
  s.offset(phase, kMaxCols, 8);
  s.reads(weights, {kF32}, rows, ceil_div(phase + cols, span));
}

void Weigh::matches(Fit& f) const {
  f.needs(0);
  const uint32_t slot = f.has(1).col;
  f.needs(1, f.row, slot);
  f.attribute("span", span);
  f.expect(uint64_t{slot} * span + phase == f.col, "`phase` is not the way from its first weight's slab");
}

}  // namespace headrace::ops
