#include "check/rules.h"
#include "ops/logprobs/op.h"

namespace headrace::ops {

void Logprobs::signature(Signature& s) const {
  s.size(tokens, kMaxCols);
  s.size(cols, tokens);
  s.offset(col, tokens - cols, kSampleTileCols);
  s.writes(out, {kF32}, 1, kSummaryWords);
  s.reads(token, {kI32}, 1, 1);
  s.reads(settings, {kI32}, 1, kLogprobsSettingsWords);
  s.scratch(scratch, kLogprobsScratchBytes);
}

void Logprobs::matches(Fit& f) const {
  const uint32_t strip = std::max(f.whole("strip"), 1U);
  f.starts_on(strip);
  f.needs(0);
  f.field("col", col, f.col);
  f.field("tokens", tokens, f.shape(0).cols);
  f.field("cols", cols, std::min(strip, tokens - col));
  for (const uint32_t input : {1, 2, 3}) f.needs(input, f.row, 0);
  f.expect(f.has(0).node == f.has(1).node, "the node's first two inputs are not the same logits");

  const Term ranked = f.element(3, f.row, 2), width{0, static_cast<int32_t>(sample_tile(tokens).cols)};
  f.field("passes", passes, f.element(3, f.row, 0));
  f.field("first", first, f.tables.apply(Opcode::kIdiv, ranked, width).value_or(Term{}));
  f.field("last", last, f.tables.apply(Opcode::kIdiv, ranked.plus(width.offset), width).value_or(Term{}));
  f.col = f.col / strip * kSummaryWords;
}

void Logprobs::takes(Taker& t) const {
  const TileShape tile = sample_tile(tokens);
  t.expect(kF32, tile);
  t.runs({{.input = 1, .part = {0, 1, 0, tokens}, .first = first, .last = last}});
  t.repeat(passes, [&] {
    for (uint32_t done = 0; done < cols; done += tile.cols)
      t.column(0, {0, 1, done, std::min(done + tile.cols, cols)});
  });
}

}  // namespace headrace::ops
