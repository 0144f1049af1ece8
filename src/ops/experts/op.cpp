#include "ops/experts/op.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "graph/expect.h"
#include "isa/footprint.h"
#include "isa/limits.h"
#include "ops/experts/rank.h"

namespace headrace::ops {
namespace {

using enum DType;

std::vector<float> weights_of(const Routing& routing, std::span<const float> logits) {
  std::vector<uint32_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](uint32_t expert) { return rank_of_logit(logits[expert]); });
  const auto share = [&](size_t place) { return std::exp(double{logits[order[place]]} - logits[order[0]]); };
  double total = 0;
  for (size_t place = 0; place < (routing.normalises ? routing.top : order.size()); ++place)
    total += share(place);
  std::vector<float> weights(logits.size());
  for (size_t place = 0; place < routing.top; ++place)
    weights[order[place]] = static_cast<float>(share(place) / total);
  return weights;
}

class Route final : public Op {
 public:
  Route(const Routing& routing, const Shape& logits, bool lists)
      : routing_(routing), logits_(logits), lists_(lists) {}

  std::string_view name() const override { return "route"; }
  Attributes attributes() const override {
    return {{"normalises", routing_.normalises ? 1 : 0}, {"slots", routing_.slots}, {"top", routing_.top}};
  }
  Reach reach(size_t /*input*/) const override { return Reach::kWindow; }
  Grain grain() const override {
    return {.rows = kMatvecMaxRows,
            .cols = round_up(routing_.slots, 8U),
            .bytes = uint64_t{4} * logits_.cols,
            .heavy = logits_.rows > kMatvecMaxRows};
  }

  void evaluate(std::span<const Matrix> inputs, const Matrix& result) const override {
    std::vector<std::vector<float>> weights;
    weights.reserve(logits_.rows);
    for (uint32_t row = 0; row < logits_.rows; ++row)
      weights.push_back(weights_of(routing_, {&inputs[0](row, 0), logits_.cols}));
    if (lists_) std::fill_n(result.data, result.cols, bits_as<float>(-1));
    for (uint32_t expert = 0, taken = 0; expert < logits_.cols; ++expert) {
      if (std::ranges::all_of(weights, [&](const std::vector<float>& row) { return row[expert] == 0; }))
        continue;
      const uint32_t slot = routing_.slots == logits_.cols ? expert : taken++;
      for (uint32_t row = 0; row < result.rows; ++row)
        result(row, slot) = lists_ ? bits_as<float>(expert) : weights[row][expert];
    }
  }

  Place lower(Lowering& lowering, const Region& region) const override {
    const bool needs_all = lists_ || routing_.slots != logits_.cols;
    const Region logits{region.row, lists_ ? logits_.rows : region.rows, 0, logits_.cols};
    require(!needs_all || logits.rows == logits_.rows, "route: the slots depend on all {} rows",
            logits_.rows);
    const Place from = lowering.operand(0, logits), out = lowering.result();
    for (uint32_t row = 0; row < logits.rows; row += kMatvecMaxRows) {
      const uint32_t rows = std::min(kMatvecMaxRows, logits.rows - row);
      lowering.compute(Opcode::kRoute, {.out = out.from(row, 0),
                                        .a = from.from(row, 0),
                                        .scratch = lowering.scratch(route_scratch_bytes(rows, logits.cols)),
                                        .rows = rows,
                                        .cols = routing_.slots,
                                        .depth = logits.cols,
                                        .block = routing_.top,
                                        .streamed = static_cast<uint8_t>(routing_.normalises)});
    }
    return out;
  }

 private:
  Routing routing_;
  Shape logits_;
  bool lists_;
};

class Choose final : public Op {
 public:
  Choose(const Routing& routing, uint32_t experts, bool lists)
      : routing_(routing), experts_(experts), lists_(lists) {}

  std::string_view name() const override { return "choose"; }
  Attributes attributes() const override {
    return {{"normalises", routing_.normalises ? 1 : 0}, {"top", routing_.top}};
  }
  Reach reach(size_t /*input*/) const override { return Reach::kWindow; }
  Grain grain() const override {
    return {.rows = 4 * kComputeWarps, .cols = kChooseMaxTop, .bytes = uint64_t{4} * experts_, .heavy = true};
  }

  void evaluate(std::span<const Matrix> inputs, const Matrix& result) const override {
    for (uint32_t row = 0; row < result.rows; ++row) {
      const std::vector<float> weights = weights_of(routing_, {&inputs[0](row, 0), experts_});
      std::fill_n(&result(row, 0), result.cols, lists_ ? bits_as<float>(-1) : 0);
      for (uint32_t expert = 0, taken = 0; expert < experts_; ++expert) {
        if (weights[expert] != 0) result(row, taken++) = lists_ ? bits_as<float>(expert) : weights[expert];
      }
    }
  }

  Place lower(Lowering& lowering, const Region& region) const override {
    const Place logits = lowering.operand(0, {region.row, region.rows, 0, experts_}), out = lowering.result();
    lowering.compute(Opcode::kChoose,
                     {.out = out,
                      .a = logits,
                      .scratch = lowering.scratch(route_scratch_bytes(kComputeWarps, experts_)),
                      .rows = region.rows,
                      .cols = routing_.top,
                      .depth = experts_,
                      .streamed = static_cast<uint8_t>(routing_.normalises)});
    return out;
  }

 private:
  Routing routing_;
  uint32_t experts_;
  bool lists_;
};

class Pick final : public Op {
 public:
  explicit Pick(const Picking& picking) : picking_(picking) {}

  std::string_view name() const override { return "pick"; }
  Attributes attributes() const override {
    return {{"across", picking_.across ? 1 : 0}, {"span", picking_.span}};
  }
  Reach reach(size_t input) const override { return input == 0 ? Reach::kTable : Reach::kTiles; }
  Grain grain() const override { return {}; }
  std::optional<Picking> picking() const override { return picking_; }

  void evaluate(std::span<const Matrix> inputs, const Matrix& result) const override {
    const auto [span, across] = picking_;
    const Matrix& matrix = inputs[0];
    for (uint32_t row = 0; row < result.rows; ++row) {
      for (uint32_t col = 0; col < result.cols; ++col) {
        const uint32_t along = across ? col : row, slab = inputs[1].integer(0, along / span);
        if (slab >= (across ? matrix.cols : matrix.rows) / span) continue;
        result(row, col) =
            across ? matrix(row, slab * span + col % span) : matrix(slab * span + row % span, col);
      }
    }
  }

  Place lower(Lowering& /*lowering*/, const Region& /*region*/) const override {
    refuse("pick: its result can only be loaded as tiles");
  }

 private:
  Picking picking_;
};

class Weigh final : public Op {
 public:
  Weigh(uint32_t span, uint32_t rows) : span_(span), rows_(rows) {}

  std::string_view name() const override { return "weigh"; }
  Attributes attributes() const override { return {{"span", span_}}; }
  Reach reach(size_t input) const override { return input == 0 ? Reach::kPointwise : Reach::kWindow; }
  Grain grain() const override { return {.bytes = uint64_t{2} * kGranuleBytes}; }

  void evaluate(std::span<const Matrix> inputs, const Matrix& result) const override {
    for (uint32_t row = 0; row < result.rows; ++row) {
      for (uint32_t col = 0; col < result.cols; ++col) {
        const float weight = inputs[1](row, col / span_);
        result(row, col) = weight == 0 ? 0 : weight * inputs[0](row, col);
      }
    }
  }

  Place lower(Lowering& lowering, const Region& region) const override {
    constexpr uint32_t kGranuleSlots = kGranuleBytes / sizeof(float);
    const uint32_t first = region.col / span_ / kGranuleSlots * kGranuleSlots;
    Region slots{region.row, region.rows, first, ceil_div(region.col + region.cols, span_) - first};
    // If the weights are computed here, that takes all the rows, and is done while the tiles of `a` arrive.
    if (rows_ <= kMatvecMaxRows) slots = {0, rows_, slots.col, slots.cols};
    const Place weights = lowering.operand(1, slots).from(region.row - slots.row, 0);
    const Place a = lowering.operand(0, region), out = lowering.result();
    lowering.compute(Opcode::kWeigh, {.out = out,
                                      .a = a,
                                      .b = weights,
                                      .rows = region.rows,
                                      .cols = region.cols,
                                      .depth = span_,
                                      .block = region.col - first * span_});
    return out;
  }

 private:
  uint32_t span_, rows_;
};

void expect_logits(std::string_view op, const Node& logits, uint32_t top) {
  const auto [dtype, rows, experts] = logits.shape;
  expect_shape(op, logits, {kF32, rows, experts});
  require(experts <= kRouteMaxExperts, "{}: there are {} experts; the limit is {}", op, experts,
          kRouteMaxExperts);
  require(top >= 1 && top <= experts, "{}: a row cannot choose {} of {}", op, top, experts);
}

Value choose(Graph& graph, Value logits, const Routing& routing, bool lists) {
  expect_logits("choose", graph[logits], routing.top);
  require(routing.top <= kChooseMaxTop, "choose: a row has {} choices; the limit is {}", routing.top,
          kChooseMaxTop);
  const Shape shape = graph[logits].shape;
  return graph.add(std::make_shared<Choose>(routing, shape.cols, lists), {logits},
                   {lists ? kI32 : kF32, shape.rows, routing.top});
}

Value route(Graph& graph, Value logits, const Routing& routing, bool lists) {
  const auto [dtype, rows, experts] = graph[logits].shape;
  expect_logits("route", graph[logits], routing.top);
  require(
      routing.slots == experts || (routing.slots < experts && routing.slots >= uint64_t{rows} * routing.top),
      "route: {} rows that choose {} of {} cannot have {} slots", rows, routing.top, experts, routing.slots);
  require(rows <= kMatvecMaxRows || (!lists && routing.slots == experts),
          "route: at most {} rows can share slots", kMatvecMaxRows);
  return graph.add(std::make_shared<Route>(routing, graph[logits].shape, lists), {logits},
                   {lists ? kI32 : kF32, lists ? 1 : rows, routing.slots});
}

}  // namespace

Value route_weights(Graph& graph, Value logits, const Routing& routing) {
  return route(graph, logits, routing, false);
}

Value route_experts(Graph& graph, Value logits, const Routing& routing) {
  return route(graph, logits, routing, true);
}

Value choose_weights(Graph& graph, Value logits, const Routing& routing) {
  return choose(graph, logits, routing, false);
}

Value choose_experts(Graph& graph, Value logits, const Routing& routing) {
  return choose(graph, logits, routing, true);
}

Value pick(Graph& graph, Value matrix, Value slabs, const Picking& picking) {
  const uint32_t grain = picking.across ? kLineBytes / 2 : kMatvecTileRows, count = graph[slabs].shape.cols;
  require(picking.span != 0 && picking.span % grain == 0 && picking.span <= UINT16_MAX,
          "pick: a slab is {} long; expected a multiple of {} up to {}", picking.span, grain, UINT16_MAX);
  Shape shape{kBf16, graph[matrix].shape.rows, graph[matrix].shape.cols};
  uint32_t& length = picking.across ? shape.cols : shape.rows;
  length = round_up(length, picking.span);
  expect_shape("pick", graph[matrix], shape);
  expect_shape("pick", graph[slabs], {kI32, 1, std::min(count, kMaxCols / picking.span)});
  length = count * picking.span;
  return graph.add(std::make_shared<Pick>(picking), {matrix, slabs}, shape);
}

Value weigh(Graph& graph, Value a, Value weights, DType result) {
  const Shape shape{result, graph[a].shape.rows, graph[a].shape.cols};
  const uint32_t slots = graph[weights].shape.cols;
  expect_floats("weigh", graph[a], result);
  expect_shape("weigh", graph[weights], {kF32, shape.rows, slots});
  require(shape.cols % (8 * slots) == 0, "weigh: {} columns are not a multiple of 8 for each of {} slots",
          shape.cols, slots);
  return graph.add(std::make_shared<Weigh>(shape.cols / slots, shape.rows), {a, weights}, shape);
}

}  // namespace headrace::ops
