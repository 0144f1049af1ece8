#include "check/rules.h"
#include "ops/sample/op.h"

namespace headrace::ops {

void Sample::signature(Signature& s) const {
  s.size(cols, kMaxCols);
  s.writes(out, {kI32}, 1, 1);
  s.reads(settings, {kI32}, 1, kSampleSettingsWords);
  s.reads(position, {kI32}, 1, 1);
  s.scratch(scratch, kSampleScratchBytes);
}

void Sample::matches(Fit& f) const {
  for (const uint32_t input : {0, 1, 2}) f.needs(input, f.row, 0);
  f.field("cols", cols, f.shape(0).cols);
  f.field("passes", passes, f.element(1, f.row, 0));
}

void Sample::takes(Taker& t) const {
  const TileShape tile = sample_tile(cols);
  t.expect(kF32, tile);
  t.repeat(passes, [&] {
    for (uint32_t col = 0; col < cols; col += tile.cols)
      t.column(0, {0, 1, col, std::min(col + tile.cols, cols)});
  });
}

}  // namespace headrace::ops
