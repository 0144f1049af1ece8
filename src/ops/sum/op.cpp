#include "ops/sum/op.h"

#include <array>
#include <tuple>

#include "graph/op.h"

namespace headrace::ops {
namespace {

void evaluate_sum(Matrices in, const Matrix& out) {
  out.fill([&](uint32_t row, uint32_t col) {
    float total = in[0](row, col);
    for (const Matrix& term : in.subspan(1)) total += term(row, col);
    return total;
  });
}

Op sum_op(uint32_t terms);

/// An `add` of the sum becomes its last term, unless that would skip a rounding.
std::optional<Value> absorb_add(Graph& graph, const Node& user, size_t own,
                                const std::vector<bool>& /*absorbable*/) {
  if (user.op->name != "add") return std::nullopt;
  const Node& partial = graph[user.inputs[own]];
  const Value other = user.inputs[1 - own];
  if (partial.shape.dtype != DType::kF32 || partial.inputs.size() == kSumMaxTerms ||
      partial.shape.rows != graph[other].shape.rows)
    return std::nullopt;
  std::vector<Value> terms = partial.inputs;
  terms.push_back(other);
  const std::string name = partial.name;
  return graph.add(sum_op(terms.size()), terms, user.shape, name);
}

Op sum_op(uint32_t terms) {
  const auto lower = [terms](Lowering& lowering, const Region& region) {
    Sum uop{.terms = terms, .rows = region.rows, .cols = region.cols};
    const std::array places{&uop.a, &uop.b, &uop.c, &uop.d, &uop.e, &uop.f};
    // The last term is the one that may be ready early, so its load should not queue behind the others.
    for (uint32_t i = terms - 1; i > 0; --i) *places[i] = lowering.operand(i, region);
    std::tie(uop.a, uop.out) = lowering.operand_and_result(0);
    return lowering.compute(uop);
  };
  return {.name = "sum",
          .reaches = {Reach::kPointwise},
          .grain = {.bytes = uint64_t{terms} * 2 * kGranuleBytes},
          .evaluate = evaluate_sum,
          .lower = lower,
          .absorb = absorb_add};
}

}  // namespace

Value sum(Graph& graph, std::span<const Value> terms, DType result) {
  ensure(terms.size() >= 2, "a sum has two terms or more");
  const Shape shape{result, graph[terms[0]].shape.rows, graph[terms[0]].shape.cols};
  for (const Value term : terms) {
    expect_floats("sum", graph[term], result);
    expect_shape("sum", graph[term], {graph[term].shape.dtype, shape.rows, shape.cols});
  }
  if (terms.size() <= kSumMaxTerms)
    return graph.add(sum_op(terms.size()), {terms.begin(), terms.end()}, shape);
  const std::string name = graph[terms[0]].name + ".sum";
  std::vector<Value> rest{graph.named(name, sum(graph, terms.first(kSumMaxTerms), DType::kF32))};
  rest.insert(rest.end(), terms.begin() + kSumMaxTerms, terms.end());
  return sum(graph, rest, result);
}

}  // namespace headrace::ops
