#include <algorithm>
#include <cmath>

#include "graph/expect.h"
#include "isa/footprint.h"
#include "ops/matmul/op.h"

namespace headrace::ops {
namespace {

class GroupedMatmul final : public Op {
 public:
  GroupedMatmul(const Picking& picking, uint32_t k, bool gated, DType result)
      : picking_(picking), k_(k), gated_(gated), result_(result) {}

  std::string_view name() const override { return "matmul"; }
  Attributes attributes() const override {
    return {{"across", picking_.across ? 1 : 0}, {"gated", gated_ ? 1 : 0}, {"span", picking_.span}};
  }
  Reach reach(size_t /*input*/) const override { return Reach::kTiles; }
  bool takes_picked() const override { return true; }

  /// A slot's tasks come together, since they share x and the event that they wait for.
  Grain grain() const override {
    return {.rows = kPanelRows,
            .cols = gated_ ? kPanelRows : 2 * kPanelRows,
            .bytes = uint64_t{3} * kPanelRows * k_ * 2,
            .heavy = true,
            .column = 1,
            .both_units = true};
  }

  void evaluate(std::span<const Matrix> inputs, const Matrix& result) const override {
    for (uint32_t row = 0; row < result.rows; ++row) {
      for (uint32_t col = 0; col < result.cols; ++col) {
        const Region own = weights_of(row, col, 1);
        const auto dot = [&](const Matrix& weights) {
          float sum = 0;
          for (uint32_t i = 0; i < k_; ++i) sum += inputs[0](row, i) * weights(own.row, own.col + i);
          return sum;
        };
        const float sum = dot(inputs[1]);
        result(row, col) = gated_ ? sum / (1 + std::exp(-sum)) * dot(inputs[2]) : sum;
      }
    }
  }

  Place lower(Lowering& lowering, const Region& region) const override {
    const TileShape tile = panel(DType::kBf16);
    std::vector<Lowering::Run> runs{{0, {region.row, region.rows, 0, k_}, tile}};
    for (uint32_t done = 0; done < region.cols; done += kPanelRows)
      runs.push_back(
          {1, weights_of(region.row, region.col + done, std::min(kPanelRows, region.cols - done)), tile});
    if (gated_) runs.push_back({2, runs.back().region, tile});
    lowering.load_woven(runs);
    lowering.compute(Opcode::kMatmul,
                     std::bit_cast<ComputeFields>(ProductFields{.result = result_,
                                                                .gated = static_cast<uint8_t>(gated_),
                                                                .rows = region.rows,
                                                                .cols = region.cols,
                                                                .depth = k_}));
    return {};
  }

 private:
  /// For some columns of a row of the result.
  Region weights_of(uint32_t row, uint32_t col, uint32_t cols) const {
    const uint32_t slab = row / kPanelRows * picking_.span;
    return picking_.across ? Region{col, cols, slab, k_} : Region{slab + col, cols, 0, k_};
  }

  Picking picking_;
  uint32_t k_;
  bool gated_;
  DType result_;
};

}  // namespace

Value grouped_matmul(Graph& graph, Value x, Value weights, std::optional<Value> second, DType result) {
  constexpr std::string_view kName = "grouped matmul";
  const std::optional<Picking> picking = picking_of(graph[weights]);
  require(picking && (!second || picking_of(graph[*second])), "{}: the weights must be picked", kName);
  const auto [span, across] = *picking;
  require(across || span % kPanelRows == 0, "{}: a slab has {} rows; expected a multiple of {}", kName, span,
          kPanelRows);
  const uint32_t slots = ceil_div(graph[x].shape.rows, kPanelRows), k = across ? span : graph[x].shape.cols;
  const uint32_t cols = across ? graph[weights].shape.rows : span;
  expect_floats(kName, graph[x], result);
  expect_shape(kName, graph[x], {DType::kBf16, slots * kPanelRows, k});
  std::vector<Value> inputs{x, weights};
  if (second) inputs.push_back(*second);
  for (const Value own : std::span(inputs).subspan(1))
    expect_shape(kName, graph[own], {DType::kBf16, across ? cols : slots * span, across ? slots * span : k});
  return graph.add(std::make_shared<GroupedMatmul>(*picking, k, second.has_value(), result),
                   std::move(inputs), {result, slots * kPanelRows, cols});
}

}  // namespace headrace::ops
