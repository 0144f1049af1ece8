#include "ops/attention/op.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "graph/op.h"
#include "ops/attention/reference.h"
#include "ops/attention/shared.h"
#include "ops/elementwise/op.h"

namespace headrace::ops {
namespace {

/// The node `attention`. A KV head has a `group` of query heads.
struct WholeAttention : AttentionOptions {
  uint32_t group = 1;
  uint32_t keys = 0;  // if not zero, it is a block_attention(), with this many for each sequence
  BlockView view{};

  /// The rows of k and v that a query sees.
  std::pair<uint32_t, uint32_t> first_and_count_of_fresh(uint32_t row) const {
    const uint32_t earlier = row % span;
    if (keys != 0) return {row / span * keys, view.is_causal ? keys - span + earlier + 1 : keys};
    const uint32_t count = window == 0 ? earlier + 1 : std::min(earlier + 1, window);
    return {row + 1 - count, count};
  }

  size_t positions_input() const { return past_sinks(kPositions, sinks.has_value()); }

  static constexpr uint32_t kWidest = 2048;  // the arena of a wider task would cost every stage some slots

  /// A grain has all the heads of a group, unless they are too wide together.
  Op op() const {
    uint32_t together = group;
    while (together > 1 && (together * head > kWidest || group % together != 0)) together -= 1;
    return op(together);
  }

  /// A grain has `together` heads, which divides the group.
  Op op(uint32_t together) const {
    Attributes all = attributes();
    all.insert({{"span", span}, {"window", window}});
    if (keys != 0) all.insert({{"keys", keys}, {"least", view.least}, {"causal", view.is_causal ? 1 : 0}});
    return {.name = "attention",
            .attributes = all,
            .reaches = reaches_of(*this),
            .grain = {.cols = together * head,
                      .bytes = uint64_t{4} * kTileBytes,
                      .widest = kWidest,
                      .heavy = true},
            .evaluate = std::bind_front(&WholeAttention::evaluate, *this),
            .lower = std::bind_front(&WholeAttention::lower, *this),
            .decompositions = std::bind_front(&WholeAttention::decompositions, *this),
            .sharding = by_heads(*this, [own = *this](uint32_t heads) {
              WholeAttention shard = own;
              shard.group = heads;
              return shard.op();
            })};
  }

  /// Across the heads of a group, each piece of which reads the group's pages. For a cut across the context,
  /// which depends on lengths that only tables know, there is attention_part.
  std::vector<Decomposition> decompositions() const {
    std::vector<Decomposition> offers;
    for (uint32_t heads = 1; heads < group && heads <= kAttentionMaxHeads; ++heads) {
      if (group % heads == 0)
        offers.push_back(
            replaced_by(fmt::format("by heads, {} at a time", heads), [*this, heads] { return op(heads); }));
    }
    return offers;
  }

  void evaluate(Matrices in, const Matrix& out) const {
    for (uint32_t row = 0; row < out.rows; ++row) {
      for (uint32_t col = 0; col < out.cols; col += head) {
        SeenKeys seen(*this, col / head / group);
        if (sinks) seen.add_sink(in[kSinks](0, col / head));
        if (keys != 0) {
          add_block(in, row, seen);
        } else {
          seen.add_history(in, {row, row % span, row / span, in[positions_input()].integer(row)}, window);
        }
        seen.attend(&in[kQ](row, col), &out(row, col));
      }
    }
  }

  void add_block(Matrices in, uint32_t row, SeenKeys& seen) const {
    const uint32_t sequence = row / span;
    const int64_t length = in[positions_input()].integer(sequence);
    for (int64_t position = view.least; position < length; ++position) {
      if (window == 0 || position + window > length)
        seen.add_cached(in[kCache], in[kPages], sequence, position);
    }
    for (uint32_t key = 0; key < keys; ++key) {
      if (!view.is_causal || key + span <= keys + row % span)
        seen.add_fresh(in[kK], in[kV], sequence * keys + key);
    }
  }

  Place lower(Lowering& lowering, const Region& region) const {
    Attention uop = uop_of(*this, Attention::kWhole);
    uop.last = lowering.new_register();
    if (window != 0 || view.least != 0) uop.first = lowering.new_register();
    // The first row's range is worked out while the operands are still on their way.
    find_range(lowering, uop, region.row);
    const auto [q, out] = lowering.operand_and_result(kQ);
    for (uint32_t row = 0; row < region.rows; ++row) {
      if (row != 0) find_range(lowering, uop, region.row + row);
      uop.out = out.from(row, 0);
      uop.q = q.from(row, 0);
      lower_row(lowering, uop, {region.row + row, 1, region.col, region.cols});
    }
    return out;
  }

  /// Puts the range of a row's cached positions in the µop's registers.
  void find_range(Lowering& lowering, const Attention& uop, uint32_t row) const {
    const uint32_t earlier = row % span;
    const auto offset = [&](uint8_t dst, int64_t by) {
      lowering.control(Opcode::kIadd, {.immediate = static_cast<int32_t>(by), .dst = dst, .src = uop.last},
                       false);
    };
    lowering.read(uop.last, positions_input(), keys != 0 ? row / span : row, 0);
    if (window != 0) offset(uop.first, 1 - int64_t{window});
    if (earlier != 0 && keys == 0) offset(uop.last, -int64_t{earlier});
    if (view.least != 0) raise_to(lowering, uop.first, window != 0 ? uop.first : Register{}, view.least);
  }

  /// The heads share their operands, so that what is fused into those takes one µop for all of them.
  void lower_row(Lowering& lowering, Attention uop, const Region& region) const {
    const uint32_t row = region.row;
    const auto [first_fresh, fresh_count] = first_and_count_of_fresh(row);
    uop.fresh = static_cast<uint8_t>(fresh_count);
    const uint32_t group_cols = group * head, end = region.col + region.cols;
    const uint32_t first_kv = region.col / group_cols, kv_end = ceil_div(end, group_cols);
    const Region fresh{first_fresh, fresh_count, first_kv * head, (kv_end - first_kv) * head};
    const Place out = uop.out, q = uop.q;
    const Place k = lowering.operand(kK, fresh), v = lowering.operand(kV, fresh);
    for (uint32_t col = region.col; col < end; col += uop.cols) {
      const uint32_t kv_head = col / group_cols;
      const uint32_t whole =
          col % group_cols == 0 && group <= kAttentionMaxHeads ? (end - col) / group_cols : 0;
      const uint32_t groups =
          std::bit_floor(std::clamp(whole, 1U, head > kSliceCols ? 1 : kAttentionMaxKvHeads));
      uop.kv_heads = static_cast<uint8_t>(groups == 1 ? 0 : groups);
      uop.cols = std::min((kv_head + groups) * group_cols, end) - col;
      if (sinks) uop.sinks = static_cast<uint16_t>((col + uop.cols) / head);
      uop.out = out.from(0, col - region.col);
      uop.q = q.from(0, col - region.col);
      uop.k = k.from(0, (kv_head - first_kv) * head);
      uop.v = v.from(0, (kv_head - first_kv) * head);
      emit_heads(lowering, uop, kv_head, row / span);
    }
  }
};

/// `shape` is that of q.
void expect_options(std::string_view op, const Graph& graph, const AttentionOptions& options,
                    const Shape& shape) {
  require(options.window <= INT32_MAX, "{}: a window of {} is too long", op, options.window);
  constexpr float kLargestFactor = 1e6;  // a score that stands for none must stay finite
  for (const auto& [name, factor] : {std::pair{"scale", options.scale}, {"soft cap", options.soft_cap}})
    require(factor >= 0 && factor <= kLargestFactor, "{}: the {} is {}; expected 0 to {}", op, name, factor,
            kLargestFactor);
  if (!options.sinks) return;
  const uint32_t heads = shape.cols / options.head;
  require(heads <= kSinksTile.cols, "{}: {} heads have sinks; the limit is {}", op, heads, kSinksTile.cols);
  expect_shape(op, graph[*options.sinks], {DType::kF32, 1, heads});
}

}  // namespace

void emit_heads(Lowering& lowering, Attention uop, uint32_t kv_head, uint32_t pages_row) {
  const uint32_t head = uop.head, out_cols = uop.variant == Attention::kPart ? part_cols(head) : head;
  const uint32_t groups = uop.kv_head_count(), slices = head / slice_cols(head), sinks = uop.sinks;
  require(slices == 1 || (lowering.machine().streams == 1 && !lowering.machine().is_split()),
          "attention with heads of {} needs both execution units", head);
  auto pages = Lowering::Pages::of_head(kCache, kv_head * slices, attention_tile(head), pages_row, uop.first,
                                        uop.last);
  pages.cols *= groups * slices;
  for (uint32_t left = uop.cols / head; left > 0;) {
    const uint32_t heads = std::min(left, groups * kAttentionMaxHeads);
    left -= heads;
    if (sinks != 0) uop.sinks = static_cast<uint16_t>(sinks - left);
    load_sinks(lowering, uop.sinks);
    lowering.load_pages(pages);
    uop.scratch = lowering.scratch(attention_scratch_bytes(heads / groups, head));
    uop.cols = heads * head;
    lowering.compute(uop);
    uop.out = uop.out.from(0, heads * out_cols);
    uop.q = uop.q.from(0, uop.cols);
  }
}

void raise_to(Lowering& lowering, uint8_t dst, uint8_t src, uint32_t least) {
  lowering.control(Opcode::kImax, {.immediate = static_cast<int32_t>(least), .dst = dst, .src = src}, false);
}

Attention uop_of(const AttentionOptions& options, Attention::Variant variant) {
  return {.scale = options.effective_scale(),
          .soft_cap = options.soft_cap,
          .head = static_cast<uint16_t>(options.head),
          .variant = variant};
}

void require_span(std::string_view op, uint32_t span) {
  require(span >= 1 && span <= kAttentionMaxFresh, "{}: the span is {}; expected 1 to {}", op, span,
          kAttentionMaxFresh);
}

std::vector<Reach> reaches_of(const AttentionOptions& options) {
  using enum Reach;
  if (options.sinks) return {kWindow, kWindow, kWindow, kTable, kTable, kTiles, kTable};
  return {kWindow, kWindow, kWindow, kTable};
}

Share kv_share(const Node& keys, uint32_t head, uint32_t ranks) {
  return Share::of_cols({split_or_repeat_heads("KV heads", keys.shape.cols / head, head, ranks)});
}

float AttentionOptions::effective_scale() const {
  return scale != 0 ? scale : 1 / std::sqrt(static_cast<float>(head));
}

Attributes AttentionOptions::attributes() const {
  Attributes all{{"head", head}};
  if (scale != 0) all["scale"] = scale;
  if (soft_cap != 0) all["soft_cap"] = soft_cap;
  if (sinks) all["sinks"] = 1;
  return all;
}

std::vector<Value> attention_inputs(std::vector<Value> first, const AttentionOptions& options,
                                    const std::vector<Value>& rest) {
  if (options.sinks) first.push_back(*options.sinks);
  first.insert(first.end(), rest.begin(), rest.end());
  return first;
}

Sharding by_heads(const AttentionOptions& options, std::function<Op(uint32_t group)> op) {
  const uint32_t head = options.head;
  const auto own = [head](const Graph& graph, const Node& node, uint32_t ranks) {
    const uint32_t heads = graph[node.inputs[kQ]].shape.cols / head;
    return std::optional(
        Share::of_cols({split_heads("attention heads", heads, node.shape.cols / heads, ranks)}));
  };
  const auto needs = [own, head, has_sinks = options.sinks.has_value()](const ShareRequest& request) {
    if (request.wanted != own(request.graph, request.node, request.ranks)) return std::vector<Share>();
    const Share q =
        request.wanted.resized(request.node.shape.cols / (request.input(kQ).shape.cols / head), head);
    const Share kv = kv_share(request.input(kK), head, request.ranks);
    std::vector<Share> shares{q, kv, kv, kv.resized(head, 2 * head), {}};
    if (has_sinks) shares.push_back(q.resized(head, 1));
    // The results of other rows, which it passes on.
    if (const Node& next = request.input(shares.size()); next.op && next.shape.dtype == DType::kBf16)
      shares.push_back(q);
    return shares;
  };
  const auto build = [op = std::move(op)](Graph& graph, const std::vector<Value>& in, const Shape& shape,
                                          const Share&) {
    return graph.add(op(graph[in[kQ]].shape.cols / graph[in[kK]].shape.cols), in, shape);
  };
  return {needs, build, own};
}

void load_sinks(Lowering& lowering, uint32_t count) {
  if (count != 0) lowering.load_tiles(kSinks, {0, 1, 0, count}, kSinksTile, 1);
}

Value as_cached(Graph& graph, Value fresh, const KvCache& cache, std::string_view suffix) {
  if (graph[cache.data].shape.dtype != DType::kFp8) return fresh;
  const std::string name = fmt::format("{}.{}", graph[fresh].name, suffix);
  return graph.named(name, cast(graph, fresh, DType::kFp8));
}

uint32_t assume_pages(Graph& graph, Value cache, Value pages, uint32_t head) {
  const uint32_t page_rows = attention_tile(head).rows;
  graph.assume(all_below(graph, pages, graph[cache].shape.rows / page_rows));
  return std::min<uint64_t>(uint64_t{graph[pages].shape.cols} * page_rows, INT32_MAX);
}

void assume_unread(Graph& graph, Value slots, Value pages, Value lengths, uint32_t head) {
  for (uint32_t row = 0; row < graph[pages].shape.rows; ++row) {
    graph.assume(Unread{.table = graph.table(slots),
                        .pages = graph.table(pages),
                        .lengths = graph.table(lengths),
                        .pages_row = row,
                        .page_rows = attention_tile(head).rows,
                        .length_row = row});
  }
}

void assume_history(Graph& graph, const KvCache& cache, const AttentionOptions& options, uint32_t rows) {
  const uint32_t longest = assume_pages(graph, cache.data, cache.pages, options.head);
  if (options.span == 1) {
    graph.assume(all_below(graph, cache.positions, longest + 1));
    assume_unread(graph, cache.slots, cache.pages, cache.positions, options.head);
    return;
  }
  const uint16_t positions = graph.table(cache.positions);
  for (uint32_t row = 0; row < rows; ++row) {
    const uint32_t earlier = row % options.span;
    graph.assume(InRange{.table = positions,
                         .row = row,
                         .rows = 1,
                         .cols = 1,
                         .least = static_cast<int32_t>(earlier),
                         .most = static_cast<int32_t>(std::min<uint32_t>(longest + earlier, INT32_MAX))});
    graph.assume(Unread{.table = graph.table(cache.slots),
                        .pages = graph.table(cache.pages),
                        .lengths = positions,
                        .pages_row = row / options.span,
                        .page_rows = attention_tile(options.head).rows,
                        .length_row = row,
                        .less = earlier});
  }
}

Shape kv_shape(std::string_view op, const Graph& graph, Value k, Value v, Value cache, uint32_t head) {
  require(head <= kMaxHeadDim && head == padded_head(head),
          "{}: the head size is {}; expected 64, 128, 256 or 512", op, head);
  const Shape shape{DType::kBf16, graph[k].shape.rows, round_up(graph[k].shape.cols, head)};
  expect_shape(op, graph[k], shape);
  expect_shape(op, graph[v], shape);
  const DType stored = graph[cache].shape.dtype == DType::kFp8 ? DType::kFp8 : DType::kBf16;
  expect_shape(op, graph[cache],
               {stored, round_up(graph[cache].shape.rows, attention_tile(head).rows), 2 * shape.cols});
  return shape;
}

Shape attention_shape(std::string_view op, const Graph& graph, Value q, Value k, Value v,
                      const KvCache& cache, const AttentionOptions& options) {
  const Shape kv = kv_shape(op, graph, k, v, cache.data, options.head);
  const Shape shape{DType::kBf16, kv.rows, round_up(graph[q].shape.cols, kv.cols)};
  expect_shape(op, graph[q], shape);
  expect_shape(op, graph[cache.slots], {DType::kI32, kv.rows, 1});
  expect_options(op, graph, options, shape);
  return shape;
}

std::pair<Shape, uint32_t> block_shape(std::string_view op, const Graph& graph, Value q, Value k, Value v,
                                       const KvCache& cache, const AttentionOptions& options) {
  const Shape kv = kv_shape(op, graph, k, v, cache.data, options.head);
  const uint32_t sequences = graph[cache.pages].shape.rows, keys = kv.rows / sequences;
  require(kv.rows % sequences == 0 && options.span >= 1 && options.span <= keys && keys <= kAttentionMaxFresh,
          "{}: {} sequences have {} keys; expected from the span of {} to {} for each", op, sequences,
          kv.rows, options.span, kAttentionMaxFresh);
  const Shape shape{DType::kBf16, sequences * options.span, round_up(graph[q].shape.cols, kv.cols)};
  expect_shape(op, graph[q], shape);
  expect_options(op, graph, options, shape);
  return {shape, keys};
}

Value attention(Graph& graph, Value q, Value k, Value v, const KvCache& cache,
                const AttentionOptions& options) {
  constexpr std::string_view kName = "attention";
  require_span(kName, options.span);
  Shape shape = attention_shape(kName, graph, q, k, v, cache, options);
  const Shape pages = graph[cache.pages].shape;
  require(uint64_t{pages.rows} * options.span <= shape.rows,
          "{}: {} sequences with a span of {} need over {} rows", kName, pages.rows, options.span,
          shape.rows);
  shape.rows = pages.rows * options.span;
  expect_shape(kName, graph[cache.pages], {DType::kI32, pages.rows, pages.cols});
  expect_shape(kName, graph[cache.positions], {DType::kI32, shape.rows, 1});
  assume_history(graph, cache, options, shape.rows);
  const uint32_t group = shape.cols / graph[k].shape.cols;
  return graph.add(WholeAttention{options, group}.op(),
                   attention_inputs({q, as_cached(graph, k, cache, "fp8"), as_cached(graph, v, cache, "fp8"),
                                     cache.data, cache.pages},
                                    options, {cache.positions}),
                   shape);
}

Value block_attention(Graph& graph, Value q, Value k, Value v, const KvCache& cache,
                      const AttentionOptions& options, const BlockView& view) {
  constexpr std::string_view kName = "attention";
  const auto [shape, keys] = block_shape(kName, graph, q, k, v, cache, options);
  expect_shape(kName, graph[cache.positions], {DType::kI32, shape.rows / options.span, 1});
  graph.assume(
      all_below(graph, cache.positions, assume_pages(graph, cache.data, cache.pages, options.head) + 1));
  assume_unread(graph, cache.slots, cache.pages, cache.positions, options.head);
  const uint32_t group = shape.cols / graph[k].shape.cols;
  return graph.add(WholeAttention{options, group, keys, view}.op(),
                   attention_inputs({q, as_cached(graph, k, cache, "fp8"), as_cached(graph, v, cache, "fp8"),
                                     cache.data, cache.pages},
                                    options, {cache.positions}),
                   shape);
}

}  // namespace headrace::ops
