#include "ops/matvec/op.h"

#include <algorithm>
#include <cmath>

#include "graph/op.h"
#include "ops/matmul/parts.h"
#include "ops/skinny/op.h"

namespace headrace::ops {
namespace {

/// A node's matvec, and how it is cut into tasks.
struct MatvecCut {
  static constexpr size_t kX = 0, kWeights = 1, kNorm = 2;

  uint32_t all_rows = 0, all_cols = 0;
  std::optional<Picking> picking;  // of the weights
  Encoding encoding = Encoding::kRows;
  Span span;
  uint32_t rows = kMatvecMaxRows;  // of x, in a grain
  uint32_t block = 0;              // 0: by the rows
  uint32_t widest = UINT32_MAX;
  float eps = 0;  // of the norm that it has taken in
  bool plus_one = false;

  Attributes attributes() const {
    Attributes all = span.attributes();
    if (eps != 0) all["eps"] = eps;
    if (plus_one) all["plus_one"] = 1;
    return all;
  }

  Op op() const {
    const uint32_t cols = matvec_tile(span.k, width(), encoding).rows;
    return {.name = "matvec",
            .attributes = attributes(),
            .reaches = {may_stream() ? Reach::kRows : Reach::kWindow, Reach::kTiles, Reach::kWindow},
            .grain = {.rows = rows,
                      .cols = cols,
                      .bytes = Layout{.encoding = as_planned(encoding)}.bytes_in(cols, span.k),
                      .widest = std::min(widest, widest_for_arena()),
                      .heavy = true,
                      .apart = span.partial},
            .evaluate = std::bind_front(&MatvecCut::evaluate, *this),
            .lower = std::bind_front(&MatvecCut::lower, *this),
            .decompositions = std::bind_front(&MatvecCut::decompositions, *this),
            .prefers_decomposition = prefers_tensor_cores(),
            .absorb_input = std::bind_front(&MatvecCut::absorb_norm, *this),
            .takes_picked = true,
            .sharding = sharding()};
  }

  /// Across its outputs, or along K. A result that is wider than its input, as logits are, is worth
  /// gathering, and is padded so that each rank's weights can be packed.
  static Sharding sharding() {
    const auto needs = [](const ShareRequest& request) -> std::vector<Share> {
      if (request.wanted.kind == Share::Kind::kCols) return {{}, request.wanted.as_rows()};
      const std::optional<Share> cut = request.wanted.is_term() ? cut_along_k(request) : std::nullopt;
      return cut ? std::vector{*cut, *cut} : std::vector<Share>();
    };
    const auto build = [](Graph& graph, const std::vector<Value>& in, const Shape& shape, const Share&) {
      return matvec(graph, in[kX], in[kWeights], shape.dtype);
    };
    const auto own = [](const Graph& graph, const Node& node, uint32_t ranks) -> std::optional<Share> {
      const uint32_t cols = node.shape.cols;
      if (cols <= graph[node.inputs[kX]].shape.cols || graph[node.inputs[kWeights]].op) return std::nullopt;
      return Share::of_cols({{cols, round_up(ceil_div(cols, ranks), 2 * kAtomRows)}});
    };
    return {needs, build, own};
  }

  /// A norm's scale can wait until the sums are done. Then no µop or stage stands between x and its product.
  std::optional<Value> absorb_norm(Graph& graph, const Node& own) const {
    const Node& norm = graph[own.inputs[kX]];
    if (norm.op->name != "rms_norm" || norm.inputs.size() != 2 || span.partial || eps != 0)
      return std::nullopt;
    const Value x = norm.inputs[0], weight = norm.inputs[1];
    MatvecCut cut = *this;
    cut.eps = static_cast<float>(norm.op->attributes.at("eps"));
    cut.plus_one = norm.op->attributes.contains("plus_one");
    if (cut.eps == 0 || graph[x].shape != norm.shape || graph[weight].shape != Shape{DType::kBf16, 1, span.k})
      return std::nullopt;
    return graph.add(cut.op(), {x, own.inputs[kWeights], weight}, own.shape);
  }

  /// A task's result waits in the arena, where it displaces weights that could be on their way.
  uint32_t widest_for_arena() const {
    return all_rows > 2 ? kTileBytes / sizeof(float) / std::min(all_rows, rows) : UINT32_MAX;
  }

  /// Each further band of rows would read the weights again.
  bool prefers_tensor_cores() const { return all_rows > kMatvecMaxRows && !picking; }

  /// A cut along K is to make x fit the arena. But with many slabs, even a part of it is too large.
  bool may_stream() const { return !span.partial || picking.has_value(); }

  /// No tile may span two slabs.
  uint32_t width() const {
    uint32_t width = kMatvecTileCols;
    while (picking && picking->across && picking->span % width != 0) width -= kLineBytes / 2;
    return width;
  }

  /// The grain is a cut along N already. A finer one takes less of the arena, and so leaves more slots.
  std::vector<Decomposition> decompositions() const {
    std::vector<Decomposition> offers;
    if (prefers_tensor_cores()) {
      offers = as_skinny(all_rows, all_cols, span.k, encoding);
      std::ranges::copy(on_tensor_cores(all_rows, all_cols, span.k, DType::kBf16, encoding),
                        std::back_inserter(offers));
    }
    const auto offer = [&](std::string label, uint32_t grain_rows, uint32_t own_block, uint32_t most_cols,
                           Traits traits) {
      const MatvecCut cut{all_rows, all_cols, picking, encoding, span, grain_rows, own_block, most_cols};
      offers.push_back(replaced_by(std::move(label), [cut] { return cut.op(); }, traits));
    };
    if (all_rows > 8) offer("along M", 8, 0, UINT32_MAX, {.rows = 8, .parts = 1});
    for (const uint32_t size : {32, 64, 128}) {
      // A taller block's scratch would leave the ring too little room.
      if (all_rows > 2 && matvec_scratch_bytes(std::min(all_rows, kMatvecMaxRows), size) <= 2 * kTileBytes)
        offer(fmt::format("in blocks of {}", size), kMatvecMaxRows, size, UINT32_MAX, {});
    }
    offer("along N in tasks of 256", kMatvecMaxRows, 32, 256, {std::min(all_rows, kMatvecMaxRows), 256, 1});
    // Each part is at least a tile wide, so that all have the tiles of the whole.
    for (uint32_t parts = 2; parts <= std::min(span.k / width(), 8U); parts *= 2) {
      const auto build = [parts, whole = *this](Graph& graph, const Node& node) {
        return sum_of_parts(graph, node, parts, whole.width(), [&](const Span& part) {
          return MatvecCut{whole.all_rows, whole.all_cols, whole.picking, whole.encoding, part}.op();
        });
      };
      offers.push_back({fmt::format("along K in {}", parts), build, {.parts = parts}});
    }
    return offers;
  }

  void evaluate(Matrices in, const Matrix& out) const {
    out.fill([&](uint32_t row, uint32_t col) {
      if (eps == 0) return span.dot(in[kX], row, in[kWeights], col);
      float sum = 0;
      for (uint32_t i = 0; i < span.k; ++i)
        sum += in[kX](row, i) * (in[kNorm](0, i) + (plus_one ? 1.0F : 0.0F)) * in[kWeights](col, i);
      return sum / std::sqrt(span.dot(in[kX], row, in[kX], row) / static_cast<float>(span.k) + eps);
    });
  }

  /// A taller block reads x less often and takes more scratch. Reading a streamed x costs bandwidth.
  static uint32_t tallest_block(const Matvec& uop, const Machine& machine) {
    constexpr uint32_t kTallest = 128;
    const bool may_be_whole = matvec_scratch_bytes(uop.rows, uop.cols) <= 3 * kTileBytes / 2;
    if (uop.streamed && uop.cols <= kTallest && may_be_whole) return kTallest;
    if (uop.rows > 2) return uop.streamed || uop.rows <= 8 ? 64 : 32;
    if (machine.lookahead_bytes == 0 && uop.rows == 1 && uop.cols <= 2 * kTallest) return 2 * kTallest;
    if (machine.lookahead_bytes == 0 || uop.streamed) return kTallest;
    const uint32_t step = uop.block_step();
    const uint64_t steps = machine.lookahead_bytes / Layout{.encoding = uop.encoding}.bytes_in(step, uop.k);
    return std::clamp<uint64_t>(steps * step, step, kTallest);
  }

  Place lower(Lowering& lowering, const Region& region) const {
    require(region.rows <= kMatvecMaxRows, "matvec: a µop takes {} rows, not {}", kMatvecMaxRows,
            region.rows);
    Matvec uop{
        .rows = region.rows, .cols = region.cols, .k = span.k, .encoding = lowering.encoding(kWeights)};
    uop.width = static_cast<uint16_t>(width() % kMatvecTileCols);
    uop.eps = eps;
    uop.plus_one = plus_one;
    if (uop.normalises()) uop.norm = lowering.operand(kNorm, {0, 1, 0, span.k});
    uop.streamed = may_stream() && lowering.is_tiled(kX);
    uop.block = std::min(round_up(region.cols, uop.block_step()),
                         block != 0 ? block : tallest_block(uop, lowering.machine()));
    const TileShape tile = matvec_tile(span.k, width(), uop.encoding);

    if (uop.streamed) {
      for (uint32_t done = 0; done < region.cols; done += uop.block) {
        for (uint32_t col = span.from, end = col + span.k; col < end; col += tile.cols) {
          const uint32_t cols = std::min(tile.cols, end - col);
          lowering.load_tiles(kX, {region.row, region.rows, col, cols}, matvec_tile(span.k, width()),
                              kMatvecMaxRows);
          lowering.load_tiles(
              kWeights, {region.col + done, std::min<uint32_t>(uop.block, region.cols - done), col, cols},
              tile, uop.block);
        }
      }
    } else {
      uop.x = lowering.operand(kX, {region.row, region.rows, span.from, span.k});
      lowering.load_tiles(kWeights, {region.col, region.cols, span.from, span.k}, tile, uop.block);
    }
    uop.out = lowering.result();
    uop.scratch = lowering.scratch(uop.scratch_bytes());
    lowering.compute(uop);
    return uop.out;
  }
};

}  // namespace

Value matvec(Graph& graph, Value x, Value weights, DType result) {
  const Shape shape{result, graph[x].shape.rows, graph[weights].shape.rows};
  const uint32_t k = graph[x].shape.cols;
  expect_floats("matvec", graph[x], result);
  expect_shape("matvec", graph[x], {DType::kBf16, shape.rows, k});
  expect_shape("matvec", graph[weights], {DType::kBf16, shape.cols, k});
  return graph.add(
      MatvecCut{shape.rows, shape.cols, picking_of(graph[weights]), encoding_of(graph, weights), {.k = k}}
          .op(),
      {x, weights}, shape);
}

}  // namespace headrace::ops
