// These rules are written from the definitions in ops/NAME/op.h, and share nothing with the lowerings beside
// those. Inputs are numbered as in the graph. A rule must account for each input and each attribute of the
// node, so one that has fallen behind its operator refuses programs and never passes a wrong one.
#include "check/handlers.h"

#include <algorithm>
#include <cmath>

#include "check/operators.h"
#include "isa/footprint.h"

namespace headrace::check {
namespace {

void unary(Fit& f) { f.needs(0, f.row, f.col); }

/// The result's region of input 1, or else that part of its only row.
void second(Fit& f) {
  if (f.shape(1).rows == 1) {
    f.needs_repeated(1, 0, f.col);
  } else {
    f.needs(1, f.row, f.col);
  }
}

void binary(Fit& f) {
  unary(f);
  second(f);
}

void gather(Fit& f) {
  f.row = f.has(1).row;
  f.needs(0, 0, f.col);
  f.needs(1, f.row, 0);
}

void pick(Fit& f) {
  const MemoryFields& load = f.event.memory();
  f.field("span", load.span(), f.whole("span"));
  f.field("across", uint32_t{load.across()}, f.whole("across"));
  f.needs(0, 0, 0);
  f.needs(1, 0, 0);
  // Which slabs there are, the runtimes tell from the tensor.
  f.expect(f.loaded().rows == f.shape(0).rows && f.loaded().cols == f.shape(0).cols,
           "its tensor is not the whole of the node's matrix");
  f.row = load.row;
  f.col = load.col;
}

void route(Fit& f) {
  f.needs(0, f.row, 0);
  f.field("experts", f.uop.depth, f.shape(0).cols);
  f.field("slots", f.uop.cols, f.whole("slots"));
  f.field("top", f.uop.block, f.whole("top"));
  f.field("normalises", uint32_t{f.uop.streamed}, f.whole("normalises"));
  if (f.uop.cols == f.uop.depth && f.uop.out.dtype() != DType::kI32) return;
  // The slots depend on every row.
  f.needs(0, 0, 0);
  f.field("rows", f.uop.rows, f.shape(0).rows);
}

void weigh(Fit& f) {
  unary(f);
  const uint32_t slot = f.has(1).col;
  f.needs(1, f.row, slot);
  f.field("span", f.uop.depth, f.whole("span"));
  f.expect(uint64_t{slot} * f.uop.depth + f.uop.block == f.col,
           "`phase` is not the way from its first weight's slab");
}

void softmax(Fit& f) {
  f.needs(0, f.row, 0);
  f.field("cols", f.uop.cols, f.shape(0).cols);
}

void choose(Fit& f) {
  f.needs(0, f.row, 0);
  f.field("experts", f.uop.depth, f.shape(0).cols);
  f.field("top", f.uop.cols, f.whole("top"));
  f.field("normalises", uint32_t{f.uop.streamed}, f.whole("normalises"));
}

void deal(Fit& f) {
  f.needs(0, 0, 0);
  f.field("tokens", f.uop.rows, f.shape(0).rows);
  f.field("top", deal_top(f.uop), f.shape(0).cols);
  f.field("experts", f.uop.depth, f.whole("experts"));
  f.field("list", uint32_t{f.uop.streamed}, f.whole("list"));
  (static_cast<DealList>(f.uop.streamed) == DealList::kExperts ? f.col : f.row) = f.uop.block;
}

void deal_tiles(Taker& t) {
  t.expect(DType::kI32, panel(DType::kI32));
  t.column(0, {0, t.uop.rows, 0, deal_top(t.uop)});
}

void combine(Fit& f) {
  f.row = f.has(1).row;
  f.field("top", f.uop.depth, f.shape(1).cols);
  f.needs(0, f.row * f.uop.depth, f.col);
  f.needs(1, f.row, 0);
}

void rms_norm(Fit& f) {
  unary(f);
  f.needs(1, 0, 0);
  f.field("group", f.uop.depth, f.shape(1).cols);
  f.field("eps", f.uop.scalar, f.real("eps"));
  f.starts_on(f.uop.depth);
}

void rope(Fit& f) {
  unary(f);
  f.needs(1, f.row, 0);
  f.needs(2, 0, 0);
  f.field("head", f.uop.depth, 2 * f.shape(2).cols);
  f.field("adjacent", uint32_t{f.uop.streamed}, f.whole("adjacent"));
  f.field("phase", f.uop.block, f.col % f.uop.depth);
}

void matvec(Fit& f) {
  f.col = f.has(1).row;
  const uint32_t from = f.whole("from"), k = f.whole("k");
  f.needs(0, f.row, from);
  f.needs(1, f.col, from);
  for (const uint32_t input : {0, 1}) f.field("k", f.uop.depth, k == 0 ? f.shape(input).cols : k);
}

void transposed_product(Fit& f) {
  f.col = f.has(1).col;
  f.needs(0, f.row, 0);
  f.needs(1, 0, f.col);
  f.field("k", f.uop.depth, f.shape(0).cols);
  f.field("k", f.uop.depth, f.shape(1).rows);
}

/// Each slot of the rows has its own slab of the weights: `span` of their rows, or else of their columns.
void grouped_product(Fit& f, const ProductFields& uop) {
  const uint32_t slot = f.row / kPanelRows, span = f.whole("span");
  const bool across = f.whole("across") != 0;
  const uint32_t top = across ? 0 : slot * span, left = across ? slot * span : 0;
  f.col = f.has(1).row - top;
  f.expect(f.row % kPanelRows + uop.rows <= kPanelRows, "its rows are of two slots");
  f.expect(f.has(1).row >= top && (across || f.col + uop.cols <= span),
           "its weights are not of its rows' slot");
  f.expect(uop.transposed == 0 && uop.adds == 0, "a grouped product is not `transposed`, and `adds` nothing");
  f.needs(0, f.row, 0);
  f.field("k", f.uop.depth, f.shape(0).cols);
  f.field("k", f.uop.depth, across ? span : f.shape(1).cols);
  f.field("gated", uint32_t{uop.gated}, f.whole("gated"));
  for (uint32_t input = 1; input <= 1U + uop.gated; ++input) {
    f.needs(input, top + f.col, left);
    f.expect(f.shape(input) == f.shape(1), "the node's two weights differ in shape");
  }
}

void matmul(Fit& f) {
  const ProductFields uop = ProductFields::of(f.uop);
  if (f.whole("span") != 0) return grouped_product(f, uop);
  uop.transposed != 0 ? transposed_product(f) : matvec(f);
  f.field("transposed", uint32_t{uop.transposed}, f.whole("transposed"));
  f.field("gated", uint32_t{uop.gated}, f.whole("gated"));
  if (uop.gated != 0) {
    f.needs(2, f.col, f.whole("from"));
    f.expect(f.shape(2) == f.shape(1), "the node's two weights differ in shape");
  }
  if (uop.adds != 0) f.needs(2, f.row, f.col);
}

void matmul_tiles(Taker& t) {
  const ProductFields uop = ProductFields::of(t.uop);
  std::vector<Taker::Run> runs{{0, {0, uop.rows, 0, uop.depth}},
                               {1, {0, std::min(uop.cols, kPanelRows), 0, uop.depth}}};
  if (uop.transposed != 0) runs[1] = {1, {0, uop.depth, 0, uop.cols}, transposed_panel()};
  if (uop.cols > kPanelRows) runs.push_back({1, {kPanelRows, uop.cols, 0, uop.depth}});
  if (uop.gated != 0) runs.push_back({2, {0, uop.cols, 0, uop.depth}});
  t.expect(uop.operands, panel(uop.operands));
  t.runs(runs);
  t.holds(runs.size() * (1 + uop.hold));
  t.reads_behind(uop.async, uop.hold);
  t.expect(uop.addend, panel(uop.addend));
  if (uop.adds != 0) t.runs({{2, {0, uop.rows, 0, uop.cols}}});
  t.gives(uop.result, uop.rows, uop.cols);
}

void matvec_tiles(Taker& t) {
  const TileShape tile = matvec_tile(t.uop.depth, matvec_width(t.uop));
  t.expect(DType::kBf16, tile);
  for (uint32_t row = 0; row < t.uop.cols; row += t.uop.block) {
    for (uint32_t col = 0; col < t.uop.depth; col += tile.cols) {
      const uint32_t col_end = std::min(col + tile.cols, t.uop.depth);
      if (t.uop.streamed != 0) t.column(0, {0, t.uop.rows, col, col_end});
      t.column(1, {row, std::min(row + t.uop.block, t.uop.cols), col, col_end});
    }
  }
}

enum LowRankInput : uint8_t { kFactors = 2, kFactorPages, kLive };

/// The number of ranks that are in use, which must be among the `ranks` that the table lists.
Term live_ranks(Fit& f, uint32_t ranks, uint32_t page_ranks) {
  const Term live = f.element(kLive, 0, 0);
  f.needs(kFactorPages, 0, 0);
  f.expect(f.shape(kFactorPages).cols * page_ranks == ranks, "the node's table does not list its ranks");
  f.expect(f.tables.range_of(live).most <= ranks, "no precondition keeps the live ranks among those listed");
  return live;
}

void shrink(Fit& f) {
  const uint32_t parts = std::clamp(f.whole("parts"), 1U, kExpandMaxParts), k = f.shape(0).cols,
                 listed = f.shape(1).cols;
  const auto start_of = [&](uint32_t part) {
    return part == parts ? k : k / kMatvecTileCols * part / parts * kMatvecTileCols;
  };
  uint32_t part = 0;
  while (part + 1 < parts && start_of(part + 1) <= f.col) ++part;
  f.field("parts", parts, f.whole("parts"));
  f.needs(0, f.row, start_of(part));
  f.needs(kFactors, 0, start_of(part));
  f.field("k", f.uop.depth, start_of(part + 1) - start_of(part));
  f.expect(f.shape(kFactors).cols == k, "the node's x and factors differ in width");

  f.col = f.has(1).col;
  f.starts_on(kShrinkPageRanks);
  second(f);
  const Term live = live_ranks(f, listed, kShrinkPageRanks), first{0, static_cast<int32_t>(f.col)};
  f.field("first", f.first, first);
  f.field("last", f.last, f.tables.apply(Opcode::kImin, live, first.plus(f.uop.cols)).value_or(Term{}));
  f.col += part * listed;
}

void shrink_tiles(Taker& t) {
  const TileShape tile = matvec_tile(t.uop.depth);
  t.expect(DType::kBf16, tile);
  for (uint32_t col = 0; col < t.uop.depth; col += tile.cols) {
    const uint32_t cols = std::min(tile.cols, t.uop.depth - col);
    if (t.uop.streamed != 0) t.column(0, {0, t.uop.rows, col, col + cols});
    t.pages(kFactors, t.first, t.last, col, cols);
  }
}

void expand(Fit& f) {
  unary(f);
  f.needs(1, f.row, 0);
  f.expect(expand_parts(f.uop) * f.uop.depth == f.shape(1).cols,
           "its `parts` of `ranks` are not all that was shrunk");
  f.field("phase", f.uop.block, f.col % (kLineBytes / 2));
  f.needs(kFactors, 0, f.col - f.uop.block);
  f.field("last", f.last, live_ranks(f, f.uop.depth, kExpandPageRanks));
}

void expand_tiles(Taker& t) {
  t.expect(DType::kBf16, expand_tile(t.uop.block, t.uop.cols));
  t.pages(kFactors, {}, t.last, 0, t.uop.block + t.uop.cols);
}

enum AttentionInput : uint8_t { kQ, kK, kV, kCache, kPages, kPositions };

/// Returns the column of k and v for the µop's query heads.
uint32_t attention_heads(Fit& f, uint32_t cols) {
  const uint32_t head = f.uop.depth;
  f.field("head", head, f.whole("head"));
  f.field("scale", f.uop.scalar, 1 / std::sqrt(static_cast<float>(head)));
  f.starts_on(head);
  const uint32_t group_cols = std::max(f.shape(kQ).cols / f.shape(kK).cols, 1U) * head;
  f.expect(f.col % group_cols + cols <= group_cols, "its query heads do not share a KV head");
  return f.col / group_cols * head;
}

void attention(Fit& f) {
  const uint32_t span = std::max(f.whole("span"), 1U), window = f.whole("window");
  const uint32_t kv_col = attention_heads(f, f.uop.cols);
  f.needs(kQ, f.row, f.col);

  // The rows of a span up to this one are fresh, and the positions before those are cached.
  const uint32_t earlier = f.row % span, fresh = window == 0 ? earlier + 1 : std::min(earlier + 1, window);
  f.field("fresh", f.uop.rows, fresh);
  f.needs(kK, f.row + 1 - fresh, kv_col);
  f.needs(kV, f.row + 1 - fresh, kv_col);

  const Term position = f.element(kPositions, f.row, 0), last = position.plus(-int64_t{earlier});
  f.field("first", f.first, window == 0 ? Term{} : position.plus(1 - int64_t{window}));
  f.field("last", f.last, last);
  f.expect(f.tables.range_of(last).least >= 0, "no precondition keeps `last` from being negative");
  f.needs(kCache, 0, 2 * kv_col);
  f.needs(kPages, f.row / span, 0);
}

void attention_part(Fit& f) {
  constexpr uint32_t kSpans = kPages + 1, kOwners = kPages + 2;
  const uint32_t kv_col = attention_heads(f, f.uop.cols), queries = f.shape(kQ).rows,
                 part = f.has(kPages).row;
  f.field("rows", f.uop.rows, queries);
  f.needs(kQ, 0, f.col);
  f.needs(kK, 0, kv_col);
  f.needs(kV, 0, kv_col);
  f.needs(kCache, 0, 2 * kv_col);
  f.needs(kPages, part, 0);

  f.field("fresh", f.uop.block, part < queries ? 1U : 0U);
  f.field("last", f.last, f.element(kSpans, part, 0));
  f.field("first", f.first, f.element(kSpans, part, 1));
  f.field("row", f.select, f.element(kOwners, part, 0));
  const Range owners = f.tables.range_of(f.select);
  f.expect(owners.least >= 0 && owners.most < queries, "no precondition keeps `row` among the queries");
  f.row = part;
  f.col = f.col / f.uop.depth * part_cols(f.uop.depth);
}

void merge(Fit& f) {
  const uint32_t head = f.uop.depth;
  f.field("head", head, f.whole("head"));
  f.field("rows", f.uop.rows, f.shape(0).rows);
  f.starts_on(part_cols(head));
  f.needs(0, 0, f.col);
  f.needs(1, 0, 0);
  f.row = f.uop.block;
  f.col = f.col / part_cols(head) * head;
}

void attention_tiles(Taker& t) {
  t.expect(DType::kBf16, attention_tile(t.uop.depth));
  t.pages(kCache, t.first, t.last, 0, 2 * t.uop.depth);
}

void attention_rows(Fit& f) {
  const uint32_t kv_col = attention_heads(f, f.uop.depth), window = f.whole("window");
  f.field("window", f.uop.cols, window);
  f.field("row", f.uop.block, f.row);
  f.needs(kQ, f.row, f.col);
  f.needs(kK, first_fresh_key(f.row, window), kv_col);
  f.needs(kV, first_fresh_key(f.row, window), kv_col);
  f.needs(kCache, 0, 2 * kv_col);
  f.needs(kPages, 0, 0);

  const Term start = f.element(kPositions, 0, 0);
  const Range starts = f.tables.range_of(start);
  f.field("first", f.first, window == 0 ? Term{} : start.plus(int64_t{f.row} + 1 - window));
  f.field("last", f.last, start);
  f.expect(starts.least >= 0 && starts.most + f.row + f.uop.rows <= INT32_MAX,
           "no precondition keeps the positions from being negative or wrapping");
}

void attention_rows_tiles(Taker& t) {
  const uint32_t head = t.uop.depth;
  const Rect fresh{0, t.uop.block + t.uop.rows - first_fresh_key(t.uop.block, t.uop.cols), 0, head};
  t.expect(DType::kBf16, panel(DType::kBf16));
  t.runs({{kQ, {0, t.uop.rows, 0, head}}});
  attention_tiles(t);
  t.expect(DType::kBf16, key_block(head));
  t.runs({{kK, fresh}, {kV, fresh}});
  t.holds(4);  // two blocks
  t.gives(DType::kBf16, t.uop.rows, head);
}

void sample(Fit& f) {
  for (const uint32_t input : {0, 1, 2}) f.needs(input, f.row, 0);
  f.field("cols", f.uop.cols, f.shape(0).cols);
  f.field("passes", f.last, f.element(1, f.row, 0));
}

void sample_tiles(Taker& t) {
  const TileShape tile = sample_tile(t.uop.cols);
  t.expect(DType::kF32, tile);
  t.repeat(t.last, [&] {
    for (uint32_t col = 0; col < t.uop.cols; col += tile.cols) {
      t.column(0, {0, 1, col, std::min(col + tile.cols, t.uop.cols)});
    }
  });
}

constexpr auto kHandlers = std::to_array<Handler>({
    {Opcode::kLoad, gather},
    {Opcode::kLoadPicked, pick},
    {Opcode::kStoreVia, stored_via},
    {.opcode = Opcode::kCopy, .computes = unary, .works_in_place = true},
    {.opcode = Opcode::kAdd, .computes = binary, .works_in_place = true},
    {.opcode = Opcode::kMul, .computes = binary, .works_in_place = true},
    {.opcode = Opcode::kSwiglu, .computes = binary, .works_in_place = true},
    {.opcode = Opcode::kRmsNorm, .computes = rms_norm, .works_in_place = true},
    {Opcode::kRope, rope},
    {Opcode::kMatvec, matvec, matvec_tiles},
    {Opcode::kAttention, attention, attention_tiles},
    {Opcode::kAttentionPart, attention_part, attention_tiles},
    {Opcode::kMerge, merge},
    {Opcode::kSample, sample, sample_tiles},
    {Opcode::kShrink, shrink, shrink_tiles},
    {.opcode = Opcode::kExpand, .computes = expand, .takes = expand_tiles, .works_in_place = true},
    {Opcode::kRoute, route},
    {Opcode::kWeigh, weigh},
    {.opcode = Opcode::kSoftmax, .computes = softmax, .works_in_place = true},
    {Opcode::kChoose, choose},
    {Opcode::kDeal, deal, deal_tiles},
    {Opcode::kCombine, combine},
    {Opcode::kApply, applied, applied_tiles},
    {Opcode::kMatmul, matmul, matmul_tiles},
    {Opcode::kAttentionRows, attention_rows, attention_rows_tiles},
});

constexpr bool is_covered(const OpcodeInfo& info) {
  return info.kind != UopKind::kCompute || std::ranges::count(kHandlers, info.opcode, &Handler::opcode) == 1;
}
static_assert(std::ranges::all_of(kOpcodes, is_covered), "each compute µop needs a row in kHandlers");

}  // namespace

const Handler& handler_of(Opcode opcode) { return *std::ranges::find(kHandlers, opcode, &Handler::opcode); }

std::optional<uint64_t> limit_of(const Program& program, uint32_t node) {
  const NodeDecl& decl = program.nodes[node];
  if (decl.op != "deal") return std::nullopt;
  // A µop has fitted the node, so its attributes are those of a valid one.
  const auto attribute = [&](std::string_view key) {
    const auto found = decl.attributes.find(key);
    return found == decl.attributes.end() ? 0 : static_cast<uint32_t>(found->second);
  };
  const Shape choices = shape_of(program, decl.inputs[0]);
  switch (static_cast<DealList>(attribute("list"))) {
    case DealList::kTokens: return choices.rows;
    case DealList::kRows:
      return uint64_t{kPanelRows} * deal_slots(choices.rows, choices.cols, attribute("experts"));
    default: return std::nullopt;
  }
}

}  // namespace headrace::check
