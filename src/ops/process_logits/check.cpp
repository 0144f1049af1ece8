#include "check/rules.h"
#include "ops/process_logits/op.h"

namespace headrace::ops {
namespace {

/// The number of the tile that holds an edit, if `ahead` is 0, or of the first tile with no earlier edit, if
/// it is one less than a tile.
Term tile_of(Fit& f, uint32_t settings_col, uint32_t ahead) {
  const Term edit = f.element(2, f.row, settings_col).plus(ahead);
  return f.tables.apply(Opcode::kIdiv, edit, {0, kEditsPerTile}).value_or(Term{});
}

}  // namespace

void ProcessLogits::signature(Signature& s) const {
  s.offset(col, kMaxCols, kGrain);
  s.size(cols, kMaxCols);
  s.size(tiles, INT32_MAX / kEditsPerTile);
  s.writes(out, {kF32}, 1, cols);
  s.reads(logits, {kF32}, 1, cols);
  s.reads(mask, {kI32}, 1, mask_words(cols));
  s.reads(settings, {kI32}, 1, kProcessSettingsWords);
}

void ProcessLogits::matches(Fit& f) const {
  f.needs(0);
  f.field("col", col, f.col);
  f.needs(1, f.row, f.col / 32);
  f.needs(2, f.row, 0);
  f.needs(3, 0, 0);
  f.field("tiles", tiles, f.shape(3).rows);
  f.expect(f.shape(3).cols == kEditTileCols, "the node's edits are not one tile wide");
  f.field("shared_first", shared_first, tile_of(f, 0, 0));
  f.field("shared_last", shared_last, tile_of(f, 1, kEditsPerTile - 1));
  f.field("own_first", own_first, tile_of(f, 2, 0));
  f.field("own_last", own_last, tile_of(f, 3, kEditsPerTile - 1));
}

void ProcessLogits::takes(Taker& t) const {
  t.expect(kI32, {1, kEditTileCols});
  t.runs({{.input = 3, .part = {0, tiles, 0, kEditTileCols}, .first = shared_first, .last = shared_last}});
  t.runs({{.input = 3, .part = {0, tiles, 0, kEditTileCols}, .first = own_first, .last = own_last}});
}

}  // namespace headrace::ops
