#include "ops/low_rank/op.h"

#include <algorithm>

#include "graph/expect.h"
#include "graph/op.h"
#include "isa/footprint.h"
#include "ops/matmul/parts.h"

namespace headrace::ops {
namespace {

constexpr size_t kFactors = 2, kPages = 3, kLive = 4;

/// The row of the factors for each live rank.
std::vector<uint32_t> live_rows(std::span<const Matrix> inputs, uint32_t page_ranks) {
  const auto live = static_cast<uint32_t>(inputs[kLive].integer(0));
  require(live <= inputs[kPages].cols * page_ranks, "{} ranks are live, but fewer are listed", live);
  std::vector<uint32_t> rows;
  for (uint32_t rank = 0; rank < round_up(live, page_ranks); ++rank) {
    const auto page = static_cast<uint32_t>(inputs[kPages].integer(0, rank / page_ranks));
    require(page < inputs[kFactors].rows / page_ranks, "the factors have no page {}", page);
    rows.push_back(page * page_ranks + rank % page_ranks);
  }
  return rows;
}

/// A short list would keep few cores busy, so the sum is cut into parts that have this many columns together.
constexpr uint32_t kBusyCols = 128;

class Shrink final : public Op {
 public:
  Shrink(uint32_t k, uint32_t listed, bool repeats_mask)
      : k_(k),
        listed_(listed),
        parts_(std::max(std::min(kBusyCols / listed, k / kMatvecTileCols), 1U)),
        repeats_mask_(repeats_mask) {}

  uint32_t cols() const { return parts_ * listed_; }

  std::string_view name() const override { return "shrink"; }
  Attributes attributes() const override { return {{"parts", parts_}}; }
  Reach reach(size_t input) const override {
    if (input == kX) return Reach::kRows;
    return input == kMask ? Reach::kWindow : Reach::kTable;
  }
  Grain grain() const override {
    return {.rows = kMatvecMaxRows,
            .cols = kShrinkPageRanks,
            .bytes = uint64_t{2} * kShrinkPageRanks * k_ / parts_,
            .widest = 32 * parts_,
            .heavy = true};
  }

  void evaluate(std::span<const Matrix> inputs, const Matrix& result) const override {
    const std::vector<uint32_t> ranks = live_rows(inputs, kShrinkPageRanks);
    for (uint32_t row = 0; row < result.rows; ++row) {
      for (uint32_t col = 0; col < result.cols; ++col) {
        const uint32_t rank = col % listed_, part = col / listed_;
        const float mask = inputs[kMask](repeats_mask_ ? 0 : row, rank);
        if (rank >= ranks.size() || mask == 0) continue;
        for (uint32_t i = start_of(part); i < start_of(part + 1); ++i)
          result(row, col) += inputs[kX](row, i) * inputs[kFactors](ranks[rank], i);
        result(row, col) *= mask;
      }
    }
  }

  Place lower(Lowering& lowering, const Region& region) const override {
    const Place x = lowering.is_tiled(kX) ? Place{} : lowering.operand(kX, {region.row, region.rows, 0, k_});
    const Place out = lowering.result();
    const Registers registers{lowering.new_register(), lowering.new_register(), lowering.new_register()};
    lowering.read(registers.live, kLive, 0, 0);
    for (uint32_t col = region.col, end = col + region.cols; col < end; col = round_up(col + 1, listed_)) {
      const uint32_t rank = col % listed_;
      lower_part(lowering, registers, col / listed_,
                 {region.row, region.rows, rank, std::min(listed_ - rank, end - col)}, x,
                 out.from(0, col - region.col));
    }
    return out;
  }

 private:
  static constexpr size_t kX = 0, kMask = 1;

  struct Registers {
    uint8_t live, first, last;
  };

  uint32_t start_of(uint32_t part) const { return start_of_part(part, parts_, k_, kMatvecTileCols); }

  /// The region's columns are ranks.
  void lower_part(Lowering& lowering, Registers registers, uint32_t part, const Region& region, Place x,
                  Place out) const {
    const auto [live, first, last] = registers;
    const bool streamed = lowering.is_tiled(kX);
    const Place mask =
        lowering.operand(kMask, repeats_mask_ ? Region{0, 1, region.col, region.cols} : region);
    const auto start = static_cast<int32_t>(region.col), end = static_cast<int32_t>(region.col + region.cols);
    lowering.control(Opcode::kImin, {.immediate = end, .dst = last, .src = live}, false);
    lowering.control(Opcode::kIadd, {.immediate = start, .dst = first}, false);

    const TileShape tile = matvec_tile(k_);
    const uint32_t from = start_of(part), to = start_of(part + 1);
    for (uint32_t col = from; col < to; col += tile.cols) {
      const uint32_t cols = std::min(tile.cols, to - col);
      if (streamed) lowering.load_tiles(kX, {region.row, region.rows, col, cols}, tile, kMatvecMaxRows);
      lowering.load_pages({kFactors, col, cols, tile, kPages, 0, first, last, region.cols});
    }
    lowering.compute(Opcode::kShrink,
                     {.out = out,
                      .a = streamed ? x : x.from(0, from),
                      .b = mask,
                      .scratch = lowering.scratch(matvec_scratch_bytes(region.rows, region.cols)),
                      .rows = region.rows,
                      .cols = region.cols,
                      .depth = to - from,
                      .first = first,
                      .last = last,
                      .streamed = static_cast<uint8_t>(streamed)});
  }

  uint32_t k_, listed_, parts_;
  bool repeats_mask_;
};

class Expand final : public Op {
 public:
  Expand(uint32_t listed, uint32_t parts, bool overlaps)
      : listed_(listed), parts_(parts), overlaps_(overlaps) {}

  std::string_view name() const override { return "expand"; }
  Reach reach(size_t input) const override {
    if (input == kShrunk) return overlaps_ ? Reach::kLate : Reach::kWindow;
    return input == kAddend ? Reach::kPointwise : Reach::kTable;
  }
  Grain grain() const override {
    return {.rows = kMatvecMaxRows, .bytes = uint64_t{kGranuleBytes} * listed_, .heavy = true};
  }

  void evaluate(std::span<const Matrix> inputs, const Matrix& result) const override {
    const std::vector<uint32_t> ranks = live_rows(inputs, kExpandPageRanks);
    for (uint32_t row = 0; row < result.rows; ++row) {
      for (uint32_t col = 0; col < result.cols; ++col) {
        float sum = 0;
        for (uint32_t i = 0; i < parts_ * listed_; ++i) {
          if (i % listed_ < ranks.size())
            sum += inputs[kShrunk](row, i) * inputs[kFactors](ranks[i % listed_], col);
        }
        result(row, col) = inputs[kAddend](row, col) + sum;
      }
    }
  }

  Place lower(Lowering& lowering, const Region& region) const override {
    // The read is over by the time that the addend's own inputs are there.
    const uint8_t last = lowering.new_register();
    lowering.read(last, kLive, 0, 0);
    const auto [addend, out] = lowering.operand_and_result(kAddend);
    const Place shrunk = lowering.operand(kShrunk, {region.row, region.rows, 0, parts_ * listed_});

    for (uint32_t done = 0; done < region.cols; done += kExpandMaxCols) {
      const uint32_t cols = std::min(kExpandMaxCols, region.cols - done);
      const uint32_t phase = (region.col + done) % (kLineBytes / 2);
      lowering.load_pages({kFactors, region.col + done - phase, phase + cols, expand_tile(phase, cols),
                           kPages, 0, 0, last, listed_});
      lowering.compute(Opcode::kExpand, {.out = out.from(0, done),
                                         .a = addend.from(0, done),
                                         .b = shrunk,
                                         .c = bits_as<Place>(parts_),
                                         .rows = region.rows,
                                         .cols = cols,
                                         .depth = listed_,
                                         .block = phase,
                                         .last = last});
    }
    return out;
  }

 private:
  static constexpr size_t kAddend = 0, kShrunk = 1;

  uint32_t listed_, parts_;
  bool overlaps_;
};

/// Returns the number of listed ranks.
uint32_t expect_list(std::string_view op, Graph& graph, const Shape& result, Value factors, uint32_t cols,
                     Value pages, Value live, uint32_t page_ranks) {
  require(result.rows <= kMatvecMaxRows, "{}: it takes {} rows, not {}", op, kMatvecMaxRows, result.rows);
  const uint32_t ranks = round_up(graph[factors].shape.rows, page_ranks), listed = graph[pages].shape.cols;
  expect_shape(op, graph[factors], {DType::kBf16, ranks, cols});
  expect_shape(op, graph[pages], {DType::kI32, 1, listed});
  expect_shape(op, graph[live], {DType::kI32, 1, 1});
  graph.assume(all_below(graph, pages, ranks / page_ranks));
  graph.assume(all_below(graph, live, listed * page_ranks + 1));
  return listed * page_ranks;
}

}  // namespace

Value shrink(Graph& graph, Value x, Value mask, Value factors, const RankList& list) {
  const Shape from = graph[x].shape;
  const uint32_t listed =
      expect_list("shrink", graph, from, factors, from.cols, list.shrink_pages, list.live, kShrinkPageRanks);
  const bool repeats_mask = graph[mask].shape.rows == 1;
  expect_shape("shrink", graph[x], {DType::kBf16, from.rows, from.cols});
  expect_shape("shrink", graph[mask], {DType::kF32, repeats_mask ? 1 : from.rows, listed});
  const auto op = std::make_shared<Shrink>(from.cols, listed, repeats_mask);
  return graph.add(op, {x, mask, factors, list.shrink_pages, list.live},
                   {DType::kBf16, from.rows, op->cols()});
}

Value expand(Graph& graph, Value addend, Value shrunk, Value factors, const RankList& list, DType result,
             bool overlaps) {
  const Shape shape{result, graph[addend].shape.rows, graph[addend].shape.cols};
  const uint32_t listed = expect_list("expand", graph, shape, factors, shape.cols, list.expand_pages,
                                      list.live, kExpandPageRanks);
  expect_floats("expand", graph[addend], result);
  const uint32_t parts = std::min(ceil_div(graph[shrunk].shape.cols, listed), kExpandMaxParts);
  expect_shape("expand", graph[shrunk], {DType::kBf16, shape.rows, parts * listed});
  return graph.add(std::make_shared<Expand>(listed, parts, overlaps),
                   {addend, shrunk, factors, list.expand_pages, list.live}, shape);
}

}  // namespace headrace::ops
