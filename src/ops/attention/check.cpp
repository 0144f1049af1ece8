#include <bit>
#include <cmath>

#include "check/rules.h"
#include "ops/attention/op.h"

namespace headrace::ops {
namespace {

void matches_whole(const Attention& uop, Fit& f, uint32_t kv_col) {
  const uint32_t span = std::max(f.whole("span"), 1U), window = f.whole("window");
  f.needs(kQ);

  // The rows of a span up to this one are fresh, and the positions before those are cached.
  const uint32_t earlier = f.row % span, fresh = window == 0 ? earlier + 1 : std::min(earlier + 1, window);
  f.field("fresh", uop.fresh, fresh);
  f.needs(kK, f.row + 1 - fresh, kv_col);
  f.needs(kV, f.row + 1 - fresh, kv_col);

  const Term position = f.element(kPositions, f.row, 0), last = position.plus(-int64_t{earlier});
  f.field("first", uop.first, window == 0 ? Term{} : position.plus(1 - int64_t{window}));
  f.field("last", uop.last, last);
  f.expect(f.tables.range_of(last).least >= 0, "no precondition keeps `last` from being negative");
  f.needs(kPages, f.row / span, 0);
}

void matches_part(const Attention& uop, Fit& f, uint32_t kv_col) {
  const uint32_t stated = f.whole("queries"), queries = stated != 0 ? stated : f.shape(kQ).rows;
  const uint32_t part = f.has(kPages).row;
  f.field("rows", uop.rows, queries);
  f.needs(kQ, 0, f.col);
  f.needs(kK, 0, kv_col);
  f.needs(kV, 0, kv_col);
  f.needs(kPages, part, 0);

  f.field("fresh", uop.fresh, part < queries ? 1U : 0U);
  f.field("last", uop.last, f.element(kSpans, part, 0));
  f.field("first", uop.first, f.element(kSpans, part, 1));
  f.field("row", uop.row, f.element(kOwners, part, 0));
  const Range owners = f.tables.range_of(f.term(uop.row));
  f.expect(owners.least >= 0 && owners.most < queries, "no precondition keeps `row` among the queries");
  f.row = part;
  f.col = f.col / uop.head * part_cols(uop.head);
}

}  // namespace

void Attention::signature(Signature& s) const {
  const bool is_part = variant == kPart;
  const uint32_t key_rows = is_part ? rows : fresh, groups = kv_head_count();
  if (is_part) {
    s.size(rows, kMaxRows);
    require(fresh <= 1, "`fresh` is {}, but must be 0 or 1", fresh);
  } else {
    require(fresh >= 1 && fresh <= kAttentionMaxFresh, "`fresh` is {}, but must be from 1 to {}", fresh,
            kAttentionMaxFresh);
  }
  require(std::has_single_bit(groups) && groups <= kAttentionMaxKvHeads,
          "`kv_heads` is {}, but must be 1, 2 or 4", kv_heads);
  s.size(head, 128, 64);
  s.size(cols, groups * kAttentionMaxHeads * head, groups * head);
  s.writes(out, {is_part ? kF32 : kBf16}, 1, is_part ? cols / head * part_cols(head) : cols);
  s.reads(q, {kBf16}, is_part ? rows : 1, cols);
  s.reads(k, {kBf16, kFp8}, key_rows, groups * head);
  s.reads(v, {k.dtype()}, key_rows, groups * head);
  s.scratch(scratch, attention_scratch_bytes(cols / groups / head, head));
  s.takes_tiles = last != 0;
  s.rows_per_tile = key_rows;
}

uint32_t Attention::matches_heads(Fit& f) const {
  f.attribute("head", head);
  f.field("scale", scale, 1 / std::sqrt(static_cast<float>(head)));
  f.starts_on(head);
  const uint32_t group_cols = std::max(f.shape(kQ).cols / f.shape(kK).cols, 1U) * head;
  if (kv_heads > 1) {
    f.starts_on(group_cols);
    f.field("cols", cols, kv_heads * group_cols);
  } else {
    f.expect(f.col % group_cols + cols <= group_cols, "its query heads do not share a KV head");
  }
  const uint32_t kv_col = f.col / group_cols * head;
  f.needs(kCache, 0, 2 * kv_col);
  return kv_col;
}

void Attention::matches(Fit& f) const {
  const uint32_t kv_col = matches_heads(f);
  variant == kPart ? matches_part(*this, f, kv_col) : matches_whole(*this, f, kv_col);
}

void Attention::takes(Taker& t) const {
  t.expect(k.dtype(), attention_tile(head));
  t.pages(kCache, first, last, 0, kv_head_count() * 2 * head);
}

}  // namespace headrace::ops
