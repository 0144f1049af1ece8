#include "ops/matmul/op.h"

#include <algorithm>

#include "graph/op.h"
#include "ops/elementwise/op.h"
#include "ops/matmul/parts.h"
#include "ops/matvec/op.h"

namespace headrace::ops {
namespace {

/// The tasks of one round then cover a square of about 2,048 elements a side, whose operands L2 reads once.
constexpr uint32_t kRowsInColumn = 16 * kPanelRows;

/// A part along K must have work enough to pay for storing its sums.
constexpr uint32_t kLeastPartSteps = 4;

/// A second step in flight hides a wait, but holds slots that loads could use. That pays only for narrow
/// tasks.
uint32_t usual_depth(uint32_t cols) { return cols == kPanelRows ? 2 : 1; }

/// A node's matmul, and the shape of its tasks.
struct Form {
  static constexpr size_t kX = 0, kWeights = 1, kThird = 2;

  DType operands = DType::kBf16, result = DType::kF32;
  Span span;
  uint32_t rows = kPanelRows, cols = 2 * kPanelRows;  // of a task
  uint32_t depth = 1;
  bool gated = false;
  std::optional<DType> addend;
  bool transposed = false;
  Encoding encoding = Encoding::kRows;  // of the weights
  Activation activation = Activation::kSilu;

  Op op() const {
    Op op{.name = "matmul",
          .attributes = gated ? gated_attributes(activation) : span.attributes(),
          .reaches = {Reach::kTiles},
          .grain = {.rows = rows,
                    .cols = cols,
                    .bytes = uint64_t{rows + cols} * span.k * bytes_of(operands),
                    .heavy = true,
                    .column = kRowsInColumn / rows,
                    .both_units = gated || cols > kPanelRows || is_packed(encoding)},
          .evaluate = std::bind_front(&Form::evaluate, *this),
          .lower = std::bind_front(&Form::lower, *this),
          .absorb = std::bind_front(&Form::absorb, *this)};
    if (transposed) op.attributes = {{"transposed", 1}};
    return op;
  }

  /// A sum or a SwiGLU is then done on the sums while they are in registers. Neither may skip a rounding.
  std::optional<Value> absorb(Graph& graph, const Node& user, size_t own,
                              const std::vector<bool>& absorbable) const {
    const auto is_plain = [&](size_t input) {
      const Node& node = graph[user.inputs[input]];
      return absorbable[input] && node.op->name == "matmul" && node.shape.dtype == DType::kF32 &&
             node.inputs.size() == 2 &&
             (node.op->attributes.empty() ||
              (node.op->attributes.contains("transposed") && user.op->name == "add"));
    };
    if (user.inputs.size() != 2) return std::nullopt;
    const Node &product = graph[user.inputs[own]], &other = graph[user.inputs[1 - own]];
    if (!is_plain(own) || other.shape.rows != user.shape.rows || product.shape.rows != user.shape.rows)
      return std::nullopt;

    Form form = *this;
    form.result = user.shape.dtype;
    std::vector<Value> inputs = product.inputs;
    if (user.op->name == "add") {
      form.addend = other.shape.dtype;
      inputs.push_back(user.inputs[1 - own]);
    } else if (user.op->name == "swiglu" && own == 0 && is_plain(1) && other.inputs[kX] == inputs[kX] &&
               encoding_of(graph, other.inputs[kWeights]) == encoding_of(graph, inputs[kWeights])) {
      if (rows > kPanelRows && form.result != DType::kBf16) return std::nullopt;
      form.gated = true;
      form.activation = activation_of(user);
      form.cols = rows > kPanelRows ? half_panel().rows : kPanelRows;
      inputs.push_back(other.inputs[kWeights]);
    } else {
      return std::nullopt;
    }
    return graph.add(form.op(), std::move(inputs), user.shape, product.name);
  }

  void evaluate(Matrices in, const Matrix& out) const {
    out.fill([&](uint32_t row, uint32_t col) {
      float sum = span.dot(in[kX], row, in[kWeights], col, transposed);
      if (gated) sum = activate(activation, sum, span.dot(in[kX], row, in[kThird], col));
      return addend ? sum + in[kThird](row, col) : sum;
    });
  }

  std::vector<Lowering::Run> weave_for(const Region& region) const {
    std::vector<Lowering::Run> runs;
    const auto add_runs = [&](size_t input, uint32_t first, uint32_t count, TileShape tile) {
      for (uint32_t done = 0; done < count; done += tile.rows)
        runs.push_back({input, {first + done, std::min(tile.rows, count - done), span.from, span.k}, tile});
    };
    const TileShape weights = rows > kPanelRows ? half_panel() : panel(operands);
    if (rows == kPanelRows) add_runs(kX, region.row, region.rows, panel(operands));
    add_runs(kWeights, region.col, region.cols, weights);
    if (transposed) runs.back() = {kWeights, {0, span.k, region.col, region.cols}, transposed_panel()};
    if (gated) add_runs(kThird, region.col, region.cols, weights);
    if (rows > kPanelRows) add_runs(kX, region.row, region.rows, panel(operands));
    return runs;
  }

  Place lower(Lowering& lowering, const Region& region) const {
    lowering.load_woven(weave_for(region));
    for (uint32_t top = 0; addend && top < region.rows; top += kPanelRows) {
      const Region own{region.row + top, std::min(kPanelRows, region.rows), region.col, region.cols};
      lowering.load_tiles(kThird, own, panel(*addend), kPanelRows);
    }
    if (region.rows > kPanelRows) lowering.store_early(kPanelRows);

    const bool overlaps = depth > 1 || is_packed(lowering.encoding(kWeights));
    lowering.compute(Matmul{.type = operands,
                            .out = result,
                            .addend = addend.value_or(DType::kBf16),
                            .gated = gated,
                            .adds = addend.has_value(),
                            .async = overlaps,
                            .hold = overlaps,
                            .transposed = transposed,
                            .encoding = lowering.encoding(kWeights),
                            .activation = activation,
                            .rows = region.rows,
                            .cols = region.cols,
                            .k = span.k});
    return {};
  }
};

Decomposition decomposition_of(const Form& whole, uint32_t parts) {
  const auto build = [whole, parts](Graph& graph, const Node& node) {
    Form form = whole;
    if (parts == 1) {
      form.result = node.shape.dtype;
      return graph.add(form.op(), node.inputs, node.shape);
    }
    return sum_of_parts(graph, node, parts, panel(form.operands).cols, [&](const Span& span) {
      form.span = span;
      return form.op();
    });
  };
  std::string label = fmt::format("in tiles of {}x{}", kPanelRows, whole.cols);
  if (parts > 1) label += fmt::format(", along K in {}", parts);
  if (whole.depth != usual_depth(whole.cols)) label += fmt::format(", {} deep", whole.depth);
  return {label, build, {whole.rows, whole.cols, parts, whole.depth}, true};
}

/// Tiles of 256x128 add in the same order as those of 128x256, and widen each weight half as often. They have
/// the same label, since lossless weights follow the plan for row-major ones.
Decomposition with_two_panels(Form whole, uint32_t parts) {
  const Decomposition plain = decomposition_of(whole, parts);
  std::swap(whole.rows, whole.cols);
  Decomposition offer = decomposition_of(whole, parts);
  offer.label = plain.label;
  offer.build = [own = offer.build, as_planned = plain.build](Graph& graph, const Node& node) {
    return (is_packed(encoding_of(graph, node.inputs[Form::kWeights])) ? own : as_planned)(graph, node);
  };
  return offer;
}

}  // namespace

std::vector<Decomposition> on_tensor_cores(uint32_t rows, uint32_t cols, uint32_t k, DType operands,
                                           Encoding encoding) {
  std::vector<Decomposition> offers;
  for (const uint32_t parts : {1, 2, 3, 4, 8}) {
    if (parts > 1 && k < parts * kLeastPartSteps * panel(operands).cols) break;
    Form form{.operands = operands, .span = {.k = k}, .encoding = encoding};
    if (takes_two_panels(encoding) && rows % (2 * kPanelRows) == 0 && cols % kPanelRows == 0)
      offers.push_back(with_two_panels(form, parts));
    for (const uint32_t width : {2 * kPanelRows, kPanelRows}) {
      for (const uint32_t depth : {usual_depth(width), 3 - usual_depth(width)}) {
        form.cols = width;
        form.depth = depth;
        offers.push_back(decomposition_of(form, parts));
      }
    }
  }
  return offers;
}

Value matmul(Graph& graph, Value x, Value weights, DType result) {
  const Shape shape{result, graph[x].shape.rows, graph[weights].shape.rows};
  const auto [operands, rows, k] = graph[x].shape;
  expect_floats("matmul", graph[x], result);
  expect_shape("matmul", graph[weights], {operands, shape.cols, k});
  if (operands == DType::kBf16) return matvec(graph, x, weights, result);
  Op op = Form{operands, result, {.k = k}}.op();
  op.decompositions = std::bind_front(on_tensor_cores, rows, shape.cols, k, operands, Encoding::kRows);
  return graph.add(std::move(op), {x, weights}, shape);
}

Value transposed_matmul(Graph& graph, Value x, Value weights, DType result) {
  const Shape shape{result, graph[x].shape.rows, graph[weights].shape.cols};
  const uint32_t k = round_up(graph[x].shape.cols, transposed_panel().rows);
  expect_floats("matmul", graph[x], result);
  expect_shape("matmul", graph[x], {DType::kBf16, shape.rows, k});
  expect_shape("matmul", graph[weights], {DType::kBf16, k, shape.cols});
  const Form form{.result = result, .span = {.k = k}, .cols = kPanelRows, .transposed = true};
  Op op = form.op();
  op.sharding.needs = [](const ShareRequest& request) {
    return request.wanted.is_term() ? std::vector{request.wanted} : std::vector{Share{}, request.wanted};
  };
  op.sharding.build = [](Graph& own, const std::vector<Value>& in, const Shape& shard, const Share&) {
    Value rounded = in[0];
    if (const Node node = own[rounded]; node.shape.dtype != DType::kBf16)
      rounded = own.named(node.name + ".bf16", cast(own, rounded, DType::kBf16));
    return transposed_matmul(own, rounded, in[1], shard.dtype);
  };
  return graph.add(std::move(op), {x, weights}, shape);
}

}  // namespace headrace::ops
