#include "ops/deal/op.h"

#include <algorithm>

#include "graph/expect.h"
#include "graph/op.h"

namespace headrace::ops {
namespace {

using enum DType;

class Deal final : public Op {
 public:
  Deal(const Shape& choices, uint32_t experts, DealList list)
      : choices_(choices), experts_(experts), list_(list) {}

  std::string_view name() const override { return "deal"; }
  Attributes attributes() const override {
    return {{"experts", experts_}, {"list", static_cast<int>(list_)}};
  }
  Reach reach(size_t /*input*/) const override { return Reach::kTiles; }

  /// Each piece counts all the choices, so there should be few.
  Grain grain() const override {
    return {.rows = 256, .cols = 256, .bytes = uint64_t{kLineBytes} * choices_.rows, .heavy = true};
  }

  void evaluate(std::span<const Matrix> inputs, const Matrix& result) const override {
    const uint32_t tokens = choices_.rows, top = choices_.cols;
    std::vector<uint32_t> list(size_t{result.rows} * result.cols,
                               list_ == DealList::kExperts ? UINT32_MAX : 0);
    for (uint32_t row = 0; list_ == DealList::kTokens && row < list.size(); ++row) list[row] = row % tokens;
    std::vector<uint32_t> dealt(tokens);
    for (uint32_t expert = 0, row = 0; expert < experts_; ++expert, row = round_up(row, kPanelRows)) {
      for (uint32_t token = 0; token < tokens; ++token) {
        bool has_chosen = false;
        for (uint32_t i = 0; i < top; ++i) has_chosen |= std::cmp_equal(inputs[0].integer(token, i), expert);
        if (!has_chosen) continue;
        if (list_ == DealList::kTokens) list.at(row) = token;
        if (list_ == DealList::kExperts) list.at(row / kPanelRows) = expert;
        if (list_ == DealList::kRows) list.at(token * top + dealt[token]++) = row;
        row += 1;
      }
    }
    std::ranges::transform(list, result.data, [](uint32_t entry) { return bits_as<float>(entry); });
  }

  Place lower(Lowering& lowering, const Region& region) const override {
    const bool is_row = list_ == DealList::kExperts;
    lowering.load_tiles(0, {0, choices_.rows, 0, choices_.cols}, panel(kI32), kPanelRows);
    const Place out = lowering.result();
    lowering.compute(Opcode::kDeal, {.out = out,
                                     .c = bits_as<Place>(choices_.cols),
                                     .scratch = lowering.scratch(deal_scratch_bytes(choices_.rows, experts_)),
                                     .rows = choices_.rows,
                                     .cols = is_row ? region.cols : region.rows,
                                     .depth = experts_,
                                     .block = is_row ? region.col : region.row,
                                     .streamed = static_cast<uint8_t>(list_)});
    return out;
  }

 private:
  Shape choices_;
  uint32_t experts_;
  DealList list_;
};

class Combine final : public Op {
 public:
  explicit Combine(uint32_t top) : top_(top) {}

  std::string_view name() const override { return "combine"; }
  Reach reach(size_t /*input*/) const override { return Reach::kWindow; }
  Grain grain() const override { return {.bytes = uint64_t{kGranuleBytes} * top_}; }

  void evaluate(std::span<const Matrix> inputs, const Matrix& result) const override {
    for (uint32_t row = 0; row < inputs[0].rows; ++row) {
      const float weight = inputs[1](row / top_, row % top_);
      for (uint32_t col = 0; col < result.cols && weight != 0; ++col)
        result(row / top_, col) += weight * inputs[0](row, col);
    }
  }

  Place lower(Lowering& lowering, const Region& region) const override {
    const Place a = lowering.operand(0, {region.row * top_, region.rows * top_, region.col, region.cols});
    const Place weights = lowering.operand(1, {region.row, region.rows, 0, top_}), out = lowering.result();
    lowering.compute(
        Opcode::kCombine,
        {.out = out, .a = a, .b = weights, .rows = region.rows, .cols = region.cols, .depth = top_});
    return out;
  }

 private:
  uint32_t top_;
};

}  // namespace

Value deal(Graph& graph, Value choices, uint32_t experts, DealList list) {
  const auto [dtype, tokens, top] = graph[choices].shape;
  expect_shape("deal", graph[choices],
               {kI32, std::min(tokens, kDealMaxTokens), std::min(top, kChooseMaxTop)});
  require(experts >= 1 && experts <= kRouteMaxExperts, "deal: there are {} experts; expected 1 to {}",
          experts, kRouteMaxExperts);
  const uint32_t slots = deal_slots(tokens, top, experts);
  Shape shape{kI32, list == DealList::kTokens ? slots * kPanelRows : tokens * top, 1};
  if (list == DealList::kExperts) shape = {kI32, 1, slots};
  return graph.add(std::make_shared<Deal>(graph[choices].shape, experts, list), {choices}, shape);
}

Value combine(Graph& graph, Value a, Value weights, DType result) {
  const auto [dtype, rows, top] = graph[weights].shape;
  const Shape all = graph[a].shape;
  expect_floats("combine", graph[a], result);
  expect_shape("combine", graph[weights], {kF32, rows, std::min(top, kChooseMaxTop)});
  expect_shape("combine", graph[a], {all.dtype, rows * top, all.cols});
  return graph.add(std::make_shared<Combine>(top), {a, weights}, {result, rows, all.cols});
}

}  // namespace headrace::ops
