#include "check/rules.h"
#include "ops/elementwise/op.h"
#include "ops/matmul/grouped_rule.h"
#include "ops/matmul/op.h"
#include "ops/matvec/op.h"

namespace headrace::ops {
namespace {

void matches_transposed(const Matmul& uop, Fit& f) {
  f.col = f.has(1).col;
  f.needs(0, f.row, 0);
  f.needs(1, 0, f.col);
  f.field("k", uop.k, f.shape(0).cols);
  f.field("k", uop.k, f.shape(1).rows);
}

void matches_grouped(const Matmul& uop, Fit& f) {
  f.expect(!uop.transposed && !uop.adds, "a grouped product is not `transposed`, and `adds` nothing");
  match_slot(f, uop, kPanelRows);
}

void takes_for_two_panels(const Matmul& uop, Taker& t) {
  const uint32_t half = half_panel().rows;
  std::vector<Taker::Run> runs{{1, {0, std::min(uop.cols, half), 0, uop.k}, uop.encoding, half_panel()},
                               {1, {half, uop.cols, 0, uop.k}, uop.encoding, half_panel()},
                               {0, {0, kPanelRows, 0, uop.k}},
                               {0, {kPanelRows, uop.rows, 0, uop.k}}};
  if (uop.gated) runs[1] = {2, runs[0].part, uop.encoding, half_panel()};
  t.expect(uop.type, panel(uop.type));
  t.runs(runs);
  t.holds(6);  // the panels of x, and all of the next step
  t.expect(uop.addend, panel(uop.addend));
  for (uint32_t top = 0; uop.adds && top < uop.rows; top += kPanelRows)
    t.runs({{2, {top, top + kPanelRows, 0, uop.cols}}});
  for (uint32_t top = 0; top < uop.rows; top += kPanelRows) t.gives(uop.out, kPanelRows, uop.cols, top);
}

}  // namespace

void Matmul::signature(Signature& s) const {
  s.size(rows, takes_two_panels(encoding) ? 2 * kPanelRows : kPanelRows);
  const bool suits_two_panels = gated ? cols <= half_panel().rows && out == kBf16 : cols == kPanelRows;
  require(
      x_panels() == 1 || (rows == 2 * kPanelRows && suits_two_panels && !grouped),
      "over {0} `rows` must be {1}, and need no `grouped`, and {0} `cols`, or if `gated` at most {2} of bf16",
      kPanelRows, 2 * kPanelRows, half_panel().rows);
  s.size(cols, gated ? kPanelRows : 2 * kPanelRows);
  s.size(k, kMaxCols);
  limit_activation(activation, gated);
  require(!gated || !adds, "`gated` and `adds` exclude each other");
  require(!transposed || (type == kBf16 && !gated && cols <= kPanelRows && k % transposed_panel().rows == 0),
          "`transposed` needs bf16, no `gated`, at most {} `cols`, and a `k` that is a multiple of {}",
          kPanelRows, transposed_panel().rows);
  require(adds || addend == kBf16, "`addend` needs `adds`");
  require(!biased || grouped, "`biased` needs `grouped`");
  if (grouped) s.needs_both_units = "is not `grouped`";
  s.has_slow_tiles = weight_panels() == 2 || x_panels() == 2;
  if (x_panels() == 2) s.tile_share = 0.75;  // two of its four tiles are halves
  if (weight_panels() == 2) s.needs_both_units = "has at most 128 `cols` and is not `gated`";
  if (!is_packed(encoding)) return;
  require(type == kBf16 && !transposed && k % kAtomCols == 0 && async && hold,
          "packed weights need bf16, no `transposed`, a `k` that is a multiple of {}, `async` and `hold`",
          kAtomCols);
  s.needs_both_units = "takes no packed weights";
}

void Matmul::matches(Fit& f) const {
  match_activation(f, activation);
  if (f.whole("span") != 0) return matches_grouped(*this, f);
  f.expect(!grouped, "it is `grouped`, but its node is not");
  transposed ? matches_transposed(*this, f) : Matvec{.k = k}.matches(f);
  f.attribute("transposed", transposed);
  f.attribute("gated", gated);
  if (gated) {
    f.needs(2, f.col, f.whole("from"));
    f.expect(f.shape(2) == f.shape(1), "the node's two weights differ in shape");
  }
  if (adds) f.needs(2);
}

void Matmul::takes(Taker& t) const {
  if (x_panels() == 2) return takes_for_two_panels(*this, t);
  std::vector<Taker::Run> runs{{0, {0, rows, 0, k}}, {1, {0, std::min(cols, kPanelRows), 0, k}, encoding}};
  if (transposed) runs[1] = {1, {0, k, 0, cols}, encoding, transposed_panel()};
  if (cols > kPanelRows) runs.push_back({1, {kPanelRows, cols, 0, k}, encoding});
  if (gated) runs.push_back({2, {0, cols, 0, k}, encoding});
  t.expect(type, panel(type));
  t.runs(runs, grouped);
  t.holds(runs.size() * (hold ? 2 : 1));
  t.reads_behind(async, hold);
  t.expect(addend, panel(addend));
  if (adds) t.runs({{2, {0, rows, 0, cols}}});
  take_biases(t, *this);
  t.gives(out, rows, cols);
}

}  // namespace headrace::ops
