#include "ops/matvec/op.h"

#include <algorithm>

#include "graph/expect.h"
#include "graph/op.h"
#include "isa/footprint.h"
#include "ops/matmul/op.h"
#include "ops/matmul/parts.h"

namespace headrace::ops {
namespace {

/// How a product is cut.
struct Cut {
  Span span;
  uint32_t rows = kMatvecMaxRows;  // of x, in a grain
  uint32_t block = 0;              // 0: by the rows
  uint32_t widest = UINT32_MAX;
};

class Matvec final : public Op {
 public:
  Matvec(const Cut& cut, const std::optional<Picking>& picking) : cut_(cut), picking_(picking) {}

  std::string_view name() const override { return "matvec"; }
  Attributes attributes() const override { return cut_.span.attributes(); }

  Reach reach(size_t input) const override {
    if (input == kWeights) return Reach::kTiles;
    return may_stream() ? Reach::kRows : Reach::kWindow;
  }
  bool takes_picked() const override { return true; }
  Grain grain() const override {
    return {.rows = cut_.rows,
            .cols = kMatvecTileRows,
            .bytes = uint64_t{2} * kMatvecTileRows * cut_.span.k,
            .widest = cut_.widest,
            .heavy = true,
            .apart = cut_.span.partial};
  }

  /// The grain is a cut along N already. A finer one takes less of the arena, and so leaves more slots.
  std::vector<Decomposition> decompositions(const Shape& shape) const override {
    std::vector<Decomposition> offers;
    if (prefers_decomposition(shape)) offers = on_tensor_cores(DType::kBf16, cut_.span.k);
    const auto offer = [&](std::string label, const Cut& cut, const Traits& traits) {
      offers.push_back(replaced_by(std::move(label), std::make_shared<Matvec>(cut, picking_), traits));
    };
    const uint32_t rows = std::min(shape.rows, kMatvecMaxRows);
    if (shape.rows > 8) offer("along M", {.span = cut_.span, .rows = 8}, {.rows = 8, .parts = 1});
    for (const uint32_t block : {32, 64, 128}) {
      if (shape.rows > 2)
        offer(fmt::format("in blocks of {}", block), {.span = cut_.span, .block = block}, {});
    }
    offer("along N in tasks of 256", {.span = cut_.span, .block = 32, .widest = 256}, {rows, 256, 1});
    // Each part is at least a tile wide, so that all have the tiles of the whole.
    for (uint32_t parts = 2; parts <= std::min(cut_.span.k / width(), 8U); parts *= 2) {
      const auto build = [parts, picking = picking_, grain = width()](Graph& graph, const Node& node) {
        return sum_of_parts(graph, node, parts, grain,
                            [&](const Span& span) { return std::make_shared<Matvec>(Cut{span}, picking); });
      };
      offers.push_back({fmt::format("along K in {}", parts), build, {.parts = parts}});
    }
    return offers;
  }

  /// Each further band of rows would read the weights again.
  bool prefers_decomposition(const Shape& shape) const override {
    return shape.rows > kMatvecMaxRows && !picking_;
  }

  void evaluate(std::span<const Matrix> inputs, const Matrix& result) const override {
    for (uint32_t row = 0; row < result.rows; ++row) {
      for (uint32_t col = 0; col < result.cols; ++col)
        result(row, col) = cut_.span.dot(inputs[kX], row, inputs[kWeights], col);
    }
  }

  Place lower(Lowering& lowering, const Region& region) const override {
    require(region.rows <= kMatvecMaxRows, "matvec: a µop takes {} rows, not {}", kMatvecMaxRows,
            region.rows);
    const bool streamed = may_stream() && lowering.is_tiled(kX);
    // A taller block reads x less often and takes more scratch. Reading a streamed x costs bandwidth.
    const uint32_t usual = streamed || region.rows <= 8 ? 64 : 32, tallest = region.rows <= 2 ? 128 : usual;
    const uint32_t block =
        std::min(round_up(region.cols, kMatvecTileRows), cut_.block != 0 ? cut_.block : tallest);
    const TileShape tile = matvec_tile(cut_.span.k, width());

    Place x;
    if (streamed) {
      for (uint32_t done = 0; done < region.cols; done += block) {
        for (uint32_t col = cut_.span.from, end = col + cut_.span.k; col < end; col += tile.cols) {
          const uint32_t cols = std::min(tile.cols, end - col);
          lowering.load_tiles(kX, {region.row, region.rows, col, cols}, tile, kMatvecMaxRows);
          lowering.load_tiles(kWeights, {region.col + done, std::min(block, region.cols - done), col, cols},
                              tile, block);
        }
      }
    } else {
      x = lowering.operand(kX, {region.row, region.rows, cut_.span.from, cut_.span.k});
      lowering.load_tiles(kWeights, {region.col, region.cols, cut_.span.from, cut_.span.k}, tile, block);
    }
    const Place out = lowering.result();
    lowering.compute(Opcode::kMatvec, {.out = out,
                                       .a = x,
                                       .c = bits_as<Place>(width() % kMatvecTileCols),
                                       .scratch = lowering.scratch(matvec_scratch_bytes(region.rows, block)),
                                       .rows = region.rows,
                                       .cols = region.cols,
                                       .depth = cut_.span.k,
                                       .block = block,
                                       .streamed = static_cast<uint8_t>(streamed)});
    return out;
  }

 private:
  static constexpr size_t kX = 0, kWeights = 1;

  /// A cut along K is to make x fit the arena. But with many slabs, even a part of it is too large.
  bool may_stream() const { return !cut_.span.partial || picking_.has_value(); }

  /// No tile may span two slabs.
  uint32_t width() const {
    uint32_t width = kMatvecTileCols;
    while (picking_ && picking_->across && picking_->span % width != 0) width -= kLineBytes / 2;
    return width;
  }

  Cut cut_;
  std::optional<Picking> picking_;  // of the weights
};

}  // namespace

Value matvec(Graph& graph, Value x, Value weights, DType result) {
  const Shape shape{result, graph[x].shape.rows, graph[weights].shape.rows};
  const uint32_t k = graph[x].shape.cols;
  expect_floats("matvec", graph[x], result);
  expect_shape("matvec", graph[x], {DType::kBf16, shape.rows, k});
  expect_shape("matvec", graph[weights], {DType::kBf16, shape.cols, k});
  return graph.add(std::make_shared<Matvec>(Cut{{.k = k}}, picking_of(graph[weights])), {x, weights}, shape);
}

}  // namespace headrace::ops
