#include "ops/matvec/op.h"

#include <algorithm>

#include "graph/expect.h"
#include "graph/op.h"
#include "isa/footprint.h"
#include "ops/elementwise/op.h"

namespace headrace::ops {
namespace {

/// How a product is cut.
struct Cut {
  uint32_t from = 0, k = 0;  // the columns that it sums over
  bool partial = false;
  uint32_t rows = kMatvecMaxRows;  // of x, in a grain
  uint32_t block = 0;              // 0: by the rows
  uint32_t widest = UINT32_MAX;
};

class Matvec final : public Op {
 public:
  explicit Matvec(const Cut& cut) : cut_(cut) {}

  std::string_view name() const override { return "matvec"; }
  Attributes attributes() const override {
    return cut_.partial ? Attributes{{"from", cut_.from}, {"k", cut_.k}} : Attributes{};
  }
  Reach reach(size_t input) const override {
    if (input == kWeights) return Reach::kTiles;
    return cut_.partial ? Reach::kWindow : Reach::kRows;
  }
  Grain grain() const override {
    return {.rows = cut_.rows,
            .cols = kMatvecTileRows,
            .bytes = uint64_t{2} * kMatvecTileRows * cut_.k,
            .widest = cut_.widest,
            .heavy = true,
            .apart = cut_.partial};
  }

  /// The grain is a cut along N already. A finer one takes less of the arena, and so leaves more slots.
  std::vector<Decomposition> decompositions(const Shape& shape) const override {
    std::vector<Decomposition> offers;
    if (shape.rows > 8)
      offers.push_back(replaced_by("along M", std::make_shared<Matvec>(Cut{.k = cut_.k, .rows = 8})));
    for (const uint32_t block : {32, 64, 128}) {
      if (shape.rows <= 2) break;
      offers.push_back(replaced_by(fmt::format("in blocks of {}", block),
                                   std::make_shared<Matvec>(Cut{.k = cut_.k, .block = block})));
    }
    offers.push_back(replaced_by("along N in tasks of 256",
                                 std::make_shared<Matvec>(Cut{.k = cut_.k, .block = 32, .widest = 256})));
    for (uint32_t parts = 2; parts <= std::min(cut_.k / kMatvecTileCols, 8U); parts *= 2) {
      offers.push_back({fmt::format("along K in {}", parts), [parts](Graph& graph, const Node& node) {
                          return sum_of_parts(graph, node, parts);
                        }});
    }
    return offers;
  }

  void evaluate(std::span<const Matrix> inputs, const Matrix& result) const override {
    for (uint32_t row = 0; row < result.rows; ++row) {
      for (uint32_t col = 0; col < result.cols; ++col) {
        float sum = 0;
        for (uint32_t i = cut_.from; i < cut_.from + cut_.k; ++i)
          sum += inputs[kX](row, i) * inputs[kWeights](col, i);
        result(row, col) = sum;
      }
    }
  }

  Place lower(Lowering& lowering, const Region& region) const override {
    require(region.rows <= kMatvecMaxRows, "matvec: a µop takes {} rows, not {}", kMatvecMaxRows,
            region.rows);
    const bool streamed = !cut_.partial && lowering.is_tiled(kX);
    // A taller block reads x less often and takes more scratch. Reading a streamed x costs bandwidth.
    const uint32_t usual = streamed || region.rows <= 8 ? 64 : 32, tallest = region.rows <= 2 ? 128 : usual;
    const uint32_t block =
        std::min(round_up(region.cols, kMatvecTileRows), cut_.block != 0 ? cut_.block : tallest);
    const TileShape tile = matvec_tile(cut_.k);

    Place x;
    if (streamed) {
      for (uint32_t done = 0; done < region.cols; done += block) {
        for (uint32_t col = 0; col < cut_.k; col += tile.cols) {
          const uint32_t cols = std::min(tile.cols, cut_.k - col);
          lowering.load_tiles(kX, {region.row, region.rows, col, cols}, tile, kMatvecMaxRows);
          lowering.load_tiles(kWeights, {region.col + done, std::min(block, region.cols - done), col, cols},
                              tile, block);
        }
      }
    } else {
      x = lowering.operand(kX, {region.row, region.rows, cut_.from, cut_.k});
      lowering.load_tiles(kWeights, {region.col, region.cols, cut_.from, cut_.k}, tile, block);
    }
    const Place out = lowering.result();
    lowering.compute(Opcode::kMatvec, {.out = out,
                                       .a = x,
                                       .scratch = lowering.scratch(matvec_scratch_bytes(region.rows, block)),
                                       .rows = region.rows,
                                       .cols = region.cols,
                                       .depth = cut_.k,
                                       .block = block,
                                       .streamed = static_cast<uint8_t>(streamed)});
    return out;
  }

 private:
  static constexpr size_t kX = 0, kWeights = 1;

  /// Each part is at least a tile wide, so that all have the tiles of the whole.
  static Value sum_of_parts(Graph& graph, const Node& node, uint32_t parts) {
    const uint32_t k = graph[node.inputs[kX]].shape.cols, tiles = k / kMatvecTileCols;
    Value sum{};
    for (uint32_t part = 0; part < parts; ++part) {
      const bool is_last = part + 1 == parts;
      const uint32_t from = tiles * part / parts * kMatvecTileCols;
      const uint32_t end = is_last ? k : tiles * (part + 1) / parts * kMatvecTileCols;
      const Value term =
          graph.named(fmt::format("{}.part{}", node.name, part),
                      graph.add(std::make_shared<Matvec>(Cut{.from = from, .k = end - from, .partial = true}),
                                node.inputs, {DType::kF32, node.shape.rows, node.shape.cols}));
      sum = part == 0 ? term
                      : graph.named(fmt::format("{}.sum{}", node.name, part),
                                    add(graph, sum, term, is_last ? node.shape.dtype : DType::kF32));
    }
    return sum;
  }

  Cut cut_;
};

}  // namespace

Value matvec(Graph& graph, Value x, Value weights, DType result) {
  const Shape shape{result, graph[x].shape.rows, graph[weights].shape.rows};
  const uint32_t k = graph[x].shape.cols;
  expect_floats("matvec", graph[x], result);
  expect_shape("matvec", graph[x], {DType::kBf16, shape.rows, k});
  expect_shape("matvec", graph[weights], {DType::kBf16, shape.cols, k});
  return graph.add(std::make_shared<Matvec>(Cut{.k = k}), {x, weights}, shape);
}

}  // namespace headrace::ops
