#include "ops/matvec/op.h"

#include <algorithm>

#include "graph/expect.h"
#include "graph/op.h"
#include "isa/footprint.h"

namespace headrace::ops {
namespace {

class Matvec final : public Op {
 public:
  explicit Matvec(uint32_t k) : k_(k) {}

  std::string_view name() const override { return "matvec"; }
  Reach reach(size_t input) const override { return input == kX ? Reach::kRows : Reach::kTiles; }
  Grain grain() const override {
    return {.rows = kMatvecMaxRows,
            .cols = kMatvecTileRows,
            .bytes = uint64_t{2} * kMatvecTileRows * k_,
            .heavy = true};
  }

  void evaluate(std::span<const Matrix> inputs, const Matrix& result) const override {
    for (uint32_t row = 0; row < result.rows; ++row) {
      for (uint32_t col = 0; col < result.cols; ++col) {
        float sum = 0;
        for (uint32_t i = 0; i < k_; ++i) sum += inputs[kX](row, i) * inputs[kWeights](col, i);
        result(row, col) = sum;
      }
    }
  }

  Place lower(Lowering& lowering, const Region& region) const override {
    const bool streamed = lowering.is_tiled(kX);
    // A taller block reads x less often and takes more scratch. Reading a streamed x costs bandwidth.
    const uint32_t tallest = streamed || region.rows <= 8 ? 64 : 32;
    const uint32_t block = std::min(round_up(region.cols, kMatvecTileRows), region.rows <= 2 ? 128 : tallest);
    const TileShape tile = matvec_tile(k_);

    Place x;
    if (streamed) {
      for (uint32_t done = 0; done < region.cols; done += block) {
        for (uint32_t col = 0; col < k_; col += tile.cols) {
          const uint32_t cols = std::min(tile.cols, k_ - col);
          lowering.load_tiles(kX, {region.row, region.rows, col, cols}, tile, kMatvecMaxRows);
          lowering.load_tiles(kWeights, {region.col + done, std::min(block, region.cols - done), col, cols},
                              tile, block);
        }
      }
    } else {
      x = lowering.operand(kX, {region.row, region.rows, 0, k_});
      lowering.load_tiles(kWeights, {region.col, region.cols, 0, k_}, tile, block);
    }
    const Place out = lowering.result();
    lowering.compute(Opcode::kMatvec, {.out = out,
                                       .a = x,
                                       .scratch = lowering.scratch(matvec_scratch_bytes(region.rows, block)),
                                       .rows = region.rows,
                                       .cols = region.cols,
                                       .depth = k_,
                                       .block = block,
                                       .streamed = static_cast<uint8_t>(streamed)});
    return out;
  }

 private:
  static constexpr size_t kX = 0, kWeights = 1;
  uint32_t k_;
};

}  // namespace

Value matvec(Graph& graph, Value x, Value weights, DType result) {
  const Shape shape{result, graph[x].shape.rows, graph[weights].shape.rows};
  const uint32_t k = graph[x].shape.cols;
  expect_floats("matvec", graph[x], result);
  expect_shape("matvec", graph[x], {DType::kBf16, shape.rows, k});
  expect_shape("matvec", graph[weights], {DType::kBf16, shape.cols, k});
  return graph.add(std::make_shared<Matvec>(k), {x, weights}, shape);
}

}  // namespace headrace::ops
