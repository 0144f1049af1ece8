#include "ops/merge/op.h"

#include <algorithm>
#include <cmath>

#include "graph/expect.h"
#include "graph/op.h"
#include "isa/footprint.h"

namespace headrace::ops {
namespace {

class Merge final : public Op {
 public:
  Merge(uint32_t head, uint32_t parts) : head_(head), parts_(parts) {}

  std::string_view name() const override { return "merge"; }
  Attributes attributes() const override { return {{"head", head_}}; }
  Reach reach(size_t /*input*/) const override { return Reach::kWindow; }
  /// It reads many times what it writes, so a consumer of whole rows should not repeat it.
  Grain grain() const override {
    return {.cols = head_, .bytes = uint64_t{4} * parts_ * part_cols(head_), .heavy = true};
  }

  void evaluate(std::span<const Matrix> inputs, const Matrix& result) const override {
    const Matrix &parts = inputs[0], &owners = inputs[1];
    for (uint32_t row = 0; row < result.rows; ++row) {
      for (uint32_t col = 0; col < result.cols; ++col) {
        const uint32_t start = col / head_ * part_cols(head_);
        float log_sum = -INFINITY;
        for (uint32_t part = 0; part < parts_; ++part) {
          const float own = parts(part, start + head_);
          if (!std::cmp_equal(owners.integer(part), row) || own == -INFINITY) continue;
          const float joint = std::max(own, log_sum) + std::log1p(std::exp(-std::abs(own - log_sum)));
          result(row, col) = result(row, col) * std::exp(log_sum - joint) +
                             parts(part, start + col % head_) * std::exp(own - joint);
          log_sum = joint;
        }
        if (log_sum == -INFINITY) result(row, col) = NAN;
      }
    }
  }

  Place lower(Lowering& lowering, const Region& region) const override {
    const Place owners = lowering.operand(1, {0, parts_, 0, 1});
    const Place parts = lowering.operand(
        0, {0, parts_, region.col / head_ * part_cols(head_), region.cols / head_ * part_cols(head_)});
    const Place out = lowering.result();
    for (uint32_t row = 0; row < region.rows; ++row) {
      lowering.compute(Opcode::kMerge, {.out = out.from(row, 0),
                                        .a = parts,
                                        .b = owners,
                                        .rows = parts_,
                                        .cols = region.cols,
                                        .depth = head_,
                                        .block = region.row + row});
    }
    return out;
  }

 private:
  uint32_t head_, parts_;
};

}  // namespace

Value merge(Graph& graph, Value parts, Value owners, uint32_t rows, uint32_t head) {
  require(head == 64 || head == 128, "merge: the head size is {}; expected 64 or 128", head);
  const uint32_t count = graph[parts].shape.rows, heads = ceil_div(graph[parts].shape.cols, part_cols(head));
  expect_shape("merge", graph[parts], {DType::kF32, count, heads * part_cols(head)});
  expect_shape("merge", graph[owners], {DType::kI32, count, 1});
  return graph.add(std::make_shared<Merge>(head, count), {parts, owners}, {DType::kBf16, rows, heads * head});
}

}  // namespace headrace::ops
