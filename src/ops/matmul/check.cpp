#include "check/rules.h"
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

/// Each 128 rows have their own slab of the weights: `span` of their rows, or else of their columns.
void matches_grouped(const Matmul& uop, Fit& f) {
  const uint32_t slot = f.row / kPanelRows, span = f.whole("span");
  const bool across = f.whole("across") != 0;
  const uint32_t top = across ? 0 : slot * span, left = across ? slot * span : 0;
  f.col = f.has(1).row - top;
  f.expect(f.row % kPanelRows + uop.rows <= kPanelRows, "its rows are of two slots");
  f.expect(f.has(1).row >= top && (across || f.col + uop.cols <= span),
           "its weights are not of its rows' slot");
  f.expect(!uop.transposed && !uop.adds, "a grouped product is not `transposed`, and `adds` nothing");
  f.needs(0, f.row, 0);
  f.field("k", uop.k, f.shape(0).cols);
  f.field("k", uop.k, across ? span : f.shape(1).cols);
  f.attribute("gated", uop.gated);
  for (uint32_t input = 1; input <= (uop.gated ? 2U : 1U); ++input) {
    f.needs(input, top + f.col, left);
    f.expect(f.shape(input) == f.shape(1), "the node's two weights differ in shape");
  }
}

}  // namespace

void Matmul::signature(Signature& s) const {
  s.size(rows, kPanelRows);
  s.size(cols, gated ? kPanelRows : 2 * kPanelRows);
  s.size(k, kMaxCols);
  require(!gated || !adds, "`gated` and `adds` exclude each other");
  require(!transposed || (type == kBf16 && !gated && cols <= kPanelRows && k % transposed_panel().rows == 0),
          "`transposed` needs bf16, no `gated`, at most {} `cols`, and a `k` that is a multiple of {}",
          kPanelRows, transposed_panel().rows);
  require(adds || addend == kBf16, "`addend` needs `adds`");
  s.has_slow_tiles = weight_panels() == 2;
  if (weight_panels() == 2) s.needs_both_units = "has at most 128 `cols` and is not `gated`";
  if (!is_packed(encoding)) return;
  require(type == kBf16 && !transposed && k % kAtomCols == 0 && async && hold,
          "packed weights need bf16, no `transposed`, a `k` that is a multiple of {}, `async` and `hold`",
          kAtomCols);
  s.needs_both_units = "takes no packed weights";
}

void Matmul::matches(Fit& f) const {
  if (f.whole("span") != 0) return matches_grouped(*this, f);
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
  std::vector<Taker::Run> runs{{0, {0, rows, 0, k}}, {1, {0, std::min(cols, kPanelRows), 0, k}, encoding}};
  if (transposed) runs[1] = {1, {0, k, 0, cols}, encoding, transposed_panel()};
  if (cols > kPanelRows) runs.push_back({1, {kPanelRows, cols, 0, k}, encoding});
  if (gated) runs.push_back({2, {0, cols, 0, k}, encoding});
  t.expect(type, panel(type));
  t.runs(runs);
  t.holds(runs.size() * (hold ? 2 : 1));
  t.reads_behind(async, hold);
  t.expect(addend, panel(addend));
  if (adds) t.runs({{2, {0, rows, 0, cols}}});
  t.gives(out, rows, cols);
}

}  // namespace headrace::ops
