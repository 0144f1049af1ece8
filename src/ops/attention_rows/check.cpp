#include "check/rules.h"
#include "ops/attention_rows/op.h"

namespace headrace::ops {
namespace {

Term constant(uint32_t value) { return {0, static_cast<int32_t>(value)}; }

/// Of expressions that are short enough to keep.
Term computed(Fit& f, Opcode opcode, Term left, Term right) {
  return f.tables.apply(opcode, left, right).value_or(Term{});
}

void matches_singles(const AttentionRows& uop, Fit& f, uint32_t singles) {
  f.field("singles", uop.singles, singles > f.row ? std::min(singles - f.row, uop.rows) : 0);
  if (uop.singles != 0) {
    f.needs(kSingles);
  } else if (singles != 0) {
    f.ignores(kSingles);
  }
}

/// The segment starts at row `start`, whose position is `length`.
void matches_segment(const AttentionRows& uop, Fit& f, Term length, Term start) {
  f.field("last", uop.last, length);
  f.field("start", uop.start, start);

  // The cached keys are those that the µop's first query of the segment sees.
  const Term shift = computed(f, Opcode::kIsub, length, computed(f, Opcode::kImin, start, constant(uop.row)));
  f.field("first", uop.first, uop.window == 0 ? Term{} : shift.plus(int64_t{uop.row} + 1 - uop.window));

  // Only blocks that end before the segment are skipped.
  const int64_t first_block = first_fresh_key(uop.row, uop.window) / kBlockKeys;
  f.field("skip", uop.skip,
          start.is_constant() ? Term{}
                              : computed(f, Opcode::kIdiv, start, constant(kBlockKeys)).plus(-first_block));

  const Range lengths = f.tables.range_of(length);
  f.expect(lengths.least >= 0 && lengths.most + uop.row + uop.rows <= INT32_MAX,
           "no precondition keeps the positions from being negative or wrapping");
  f.expect(f.tables.range_of(start).least >= 0, "no precondition keeps `start` from being negative");
}

}  // namespace

void AttentionRows::signature(Signature& s) const {
  s.size(rows, kPanelRows);
  s.size(head, 128, 64);
  s.offset(row, kMaxCols);
  s.offset(window, INT32_MAX);
  s.offset(singles, rows);
}

void AttentionRows::matches(Fit& f) const {
  const uint32_t kv_col = Attention{.cols = head, .head = head, .scale = scale}.matches_heads(f);
  f.attribute("window", window);
  f.field("row", row, f.row);
  f.needs(kQ);
  f.needs(kK, first_fresh_key(row, window), kv_col);
  f.needs(kV, first_fresh_key(row, window), kv_col);

  const bool is_ragged = f.whole("ragged") != 0, has_singles = is_ragged && f.shape(kSingles).dtype != kI32;
  const uint32_t tile = is_ragged ? row / kPanelRows : 0, spans = has_singles ? kSingles + 1 : kSpans;
  f.expect(!is_ragged || row % kPanelRows + rows <= kPanelRows, "its queries are not of one tile");
  f.needs(kPages, tile, 0);
  matches_singles(*this, f, has_singles ? f.shape(kSingles).rows : 0);
  matches_segment(*this, f, f.element(spans, tile, 0), is_ragged ? f.element(spans, tile, 1) : Term{});
}

void AttentionRows::takes(Taker& t) const {
  const check::Rect fresh{0, row + rows - first_fresh_key(row, window), 0, head};
  t.expect(kBf16, panel(kBf16));
  t.runs({{kQ, {0, rows, 0, head}}});
  t.expect(cache_type(), attention_tile(head));
  t.pages(kCache, first, last, 0, 2 * head);
  t.expect(kBf16, key_block(head));
  t.runs({{.input = kK, .part = fresh, .first = skip}, {.input = kV, .part = fresh, .first = skip}});
  t.holds(4);  // two blocks
  t.expect(kBf16, panel(kBf16));
  if (singles != 0) t.runs({{kSingles, {0, singles, 0, head}}});
  t.gives(kBf16, rows, head);
}

}  // namespace headrace::ops
