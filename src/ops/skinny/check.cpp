#include "check/rules.h"
#include "ops/matvec/op.h"
#include "ops/skinny/op.h"

namespace headrace::ops {
namespace {

/// Each `group` rows have their own slab of the weights: `span` of their rows, or else of their columns.
void matches_grouped(const Skinny& uop, Fit& f) {
  const uint32_t span = f.whole("span"), group = std::max(f.whole("group"), 1U);
  const bool across = f.whole("across") != 0;
  f.row = f.has(1).row;
  const uint32_t slot = f.row / group, top = across ? 0 : slot * span, left = across ? slot * span : 0;
  f.col = f.has(2).row - top;
  f.expect(f.row % group + uop.rows <= group, "its rows are of two slots");
  f.expect(f.has(2).row >= top && (across || f.col + uop.cols <= span),
           "its weights are not of its rows' slot");
  f.needs(0, 0, slot - uop.slot);
  f.needs(1, f.row, 0);
  f.field("k", uop.k, f.shape(1).cols);
  f.field("k", uop.k, across ? span : f.shape(2).cols);
  for (uint32_t input = 2; input <= (uop.gated ? 3U : 2U); ++input) {
    f.needs(input, top + f.col, left);
    f.expect(f.shape(input) == f.shape(2), "the node's two weights differ in shape");
  }
}

}  // namespace

void Skinny::signature(Signature& s) const {
  s.size(rows, kSkinnyMaxRows);
  s.size(width, 2 * kAtomCols, kAtomCols);
  s.size(height, kSkinnyTileWeights / width, kAtomRows);
  s.size(cols, gated ? height : 2 * height);
  s.size(k, kMaxCols, width);
  s.writes(out, kReal, rows, cols);
  s.offset(slot, grouped ? kGranuleBytes / sizeof(int32_t) - 1 : 0);
  if (grouped) s.reads(experts, {kI32}, 1, slot + 1);
  s.rows_per_tile = rows;
}

void Skinny::matches(Fit& f) const {
  f.attribute("gated", gated);
  f.expect(grouped == (f.whole("span") != 0), "only one of it and its node is grouped");
  if (grouped) return matches_grouped(*this, f);
  Matvec{.k = k}.matches(f);
  if (!gated) return;
  f.needs(2, f.col, f.whole("from"));
  f.expect(f.shape(2) == f.shape(1), "the node's two weights differ in shape");
}

void Skinny::takes(Taker& t) const {
  const check::Rect top{0, std::min(cols, height), 0, k}, rest{height, cols, 0, k};
  const uint8_t x = grouped ? 1 : 0, weights = x + 1, second = weights + (gated ? 1 : 0);
  t.expect(kBf16, weight_tile());
  t.runs({{x, {0, rows, 0, k}, Encoding::kRows, x_tile()},
          {weights, top, encoding},
          {second, cols > height ? rest : top, encoding}});
  t.holds(6);  // two steps
}

}  // namespace headrace::ops
