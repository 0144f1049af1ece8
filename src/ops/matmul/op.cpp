#include "ops/matmul/op.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "graph/expect.h"
#include "isa/footprint.h"
#include "ops/matmul/parts.h"
#include "ops/matvec/op.h"

namespace headrace::ops {
namespace {

/// The tasks of one round then cover a square of about 2,048 elements a side, whose operands L2 reads once.
constexpr uint32_t kTasksInColumn = 16;

/// A part along K must have work enough to pay for storing its sums.
constexpr uint32_t kLeastPartSteps = 4;

/// A second step under way hides a wait, and keeps its slots from the loads. That pays only if they are few.
uint32_t usual_depth(uint32_t cols) { return cols == kPanelRows ? 2 : 1; }

struct Form {
  DType operands = DType::kBf16, result = DType::kF32;
  Span span;
  uint32_t cols = 2 * kPanelRows;  // of a task
  uint32_t depth = 1;
  bool gated = false;
  std::optional<DType> addend;
  bool transposed = false;
};

class Matmul final : public Op {
 public:
  explicit Matmul(const Form& form) : form_(form) {}

  std::string_view name() const override { return "matmul"; }

  Attributes attributes() const override {
    if (form_.transposed) return {{"transposed", 1}};
    return form_.gated ? Attributes{{"gated", 1}} : form_.span.attributes();
  }

  Reach reach(size_t /*input*/) const override { return Reach::kTiles; }

  Grain grain() const override {
    return {.rows = kPanelRows,
            .cols = form_.cols,
            .bytes = uint64_t{kPanelRows + form_.cols} * form_.span.k * bytes_of(form_.operands),
            .heavy = true,
            .column = kTasksInColumn,
            .both_units = form_.gated || form_.cols > kPanelRows};
  }

  std::vector<Decomposition> decompositions(const Shape& /*shape*/) const override {
    return form_.transposed ? std::vector<Decomposition>() : on_tensor_cores(form_.operands, form_.span.k);
  }

  /// A sum or a SwiGLU is then done on the sums while they are in registers. Neither may skip a rounding.
  std::optional<Value> absorb(Graph& graph, const Node& user, const std::vector<bool>& spent) const override {
    const auto is_plain = [&](size_t input) {
      const auto* op = dynamic_cast<const Matmul*>(graph[user.inputs[input]].op.get());
      return spent[input] && op != nullptr && op->form_.result == DType::kF32 && !op->form_.span.partial &&
             !op->form_.gated && !op->form_.addend && (!op->form_.transposed || user.op->name() == "add");
    };
    if (user.inputs.size() != 2) return std::nullopt;
    const size_t own = graph[user.inputs[0]].op.get() == this ? 0 : 1;
    const Node &product = graph[user.inputs[own]], &other = graph[user.inputs[1 - own]];
    if (!is_plain(own) || other.shape.rows != user.shape.rows || product.shape.rows != user.shape.rows)
      return std::nullopt;

    Form form = form_;
    form.result = user.shape.dtype;
    std::vector<Value> inputs = product.inputs;
    if (user.op->name() == "add") {
      form.addend = other.shape.dtype;
      inputs.push_back(user.inputs[1 - own]);
    } else if (user.op->name() == "swiglu" && own == 0 && is_plain(1) && other.inputs[kX] == inputs[kX]) {
      form.gated = true;
      form.cols = kPanelRows;
      inputs.push_back(other.inputs[kWeights]);
    } else {
      return std::nullopt;
    }
    return graph.add(std::make_shared<Matmul>(form), std::move(inputs), user.shape, product.name);
  }

  void evaluate(std::span<const Matrix> inputs, const Matrix& result) const override {
    for (uint32_t row = 0; row < result.rows; ++row) {
      for (uint32_t col = 0; col < result.cols; ++col) {
        float sum = form_.span.dot(inputs[kX], row, inputs[kWeights], col, form_.transposed);
        if (form_.gated)
          sum = sum / (1 + std::exp(-sum)) * form_.span.dot(inputs[kX], row, inputs[kThird], col);
        result(row, col) = form_.addend ? sum + inputs[kThird](row, col) : sum;
      }
    }
  }

  Place lower(Lowering& lowering, const Region& region) const override {
    std::vector<Lowering::Run> runs;
    const auto add_run = [&](size_t input, uint32_t row, uint32_t rows) {
      runs.push_back({input, {row, rows, form_.span.from, form_.span.k}, panel(form_.operands)});
    };
    add_run(kX, region.row, region.rows);
    for (uint32_t done = 0; done < region.cols; done += kPanelRows)
      add_run(kWeights, region.col + done, std::min(kPanelRows, region.cols - done));
    if (form_.transposed)
      runs.back() = {kWeights, {0, form_.span.k, region.col, region.cols}, transposed_panel()};
    if (form_.gated) add_run(kThird, region.col, region.cols);
    lowering.load_woven(runs);
    if (form_.addend) lowering.load_tiles(kThird, region, panel(*form_.addend), kPanelRows);

    const auto overlaps = static_cast<uint8_t>(form_.depth > 1);
    lowering.compute(Opcode::kMatmul, std::bit_cast<ComputeFields>(ProductFields{
                                          .operands = form_.operands,
                                          .result = form_.result,
                                          .addend = form_.addend.value_or(DType::kBf16),
                                          .gated = static_cast<uint8_t>(form_.gated),
                                          .adds = static_cast<uint8_t>(form_.addend.has_value()),
                                          .async = overlaps,
                                          .hold = overlaps,
                                          .transposed = static_cast<uint8_t>(form_.transposed),
                                          .rows = region.rows,
                                          .cols = region.cols,
                                          .depth = form_.span.k}));
    return {};
  }

 private:
  static constexpr size_t kX = 0, kWeights = 1, kThird = 2;

  Form form_;
};

Decomposition decomposition_of(const Form& whole, uint32_t parts) {
  const auto build = [whole, parts](Graph& graph, const Node& node) {
    Form form = whole;
    if (parts == 1) {
      form.result = node.shape.dtype;
      return graph.add(std::make_shared<Matmul>(form), node.inputs, node.shape);
    }
    return sum_of_parts(graph, node, parts, panel(form.operands).cols, [&](const Span& span) {
      form.span = span;
      return std::make_shared<Matmul>(form);
    });
  };
  std::string label = fmt::format("in tiles of {}x{}", kPanelRows, whole.cols);
  if (parts > 1) label += fmt::format(", along K in {}", parts);
  if (whole.depth != usual_depth(whole.cols)) label += fmt::format(", {} deep", whole.depth);
  return {label, build, {kPanelRows, whole.cols, parts, whole.depth}, true};
}

}  // namespace

std::vector<Decomposition> on_tensor_cores(DType operands, uint32_t k) {
  std::vector<Decomposition> offers;
  for (const uint32_t parts : {1, 2, 3, 4, 8}) {
    if (parts > 1 && k < parts * kLeastPartSteps * panel(operands).cols) break;
    for (const uint32_t cols : {2 * kPanelRows, kPanelRows}) {
      for (const uint32_t depth : {usual_depth(cols), 3 - usual_depth(cols)})
        offers.push_back(
            decomposition_of({.operands = operands, .span = {.k = k}, .cols = cols, .depth = depth}, parts));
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
  return graph.add(std::make_shared<Matmul>(Form{operands, result, {.k = k}}), {x, weights}, shape);
}

Value transposed_matmul(Graph& graph, Value x, Value weights, DType result) {
  const Shape shape{result, graph[x].shape.rows, graph[weights].shape.cols};
  const uint32_t k = round_up(graph[x].shape.cols, transposed_panel().rows);
  expect_floats("matmul", graph[x], result);
  expect_shape("matmul", graph[x], {DType::kBf16, shape.rows, k});
  expect_shape("matmul", graph[weights], {DType::kBf16, k, shape.cols});
  const Form form{.result = result, .span = {.k = k}, .cols = kPanelRows, .transposed = true};
  return graph.add(std::make_shared<Matmul>(form), {x, weights}, shape);
}

}  // namespace headrace::ops
