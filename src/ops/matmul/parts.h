// What the products share: the reference, and the cut along K.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <functional>

#include "graph/op.h"
#include "ops/elementwise/activation.h"
#include "ops/sum/op.h"

namespace headrace::ops {

/// The columns that a matmul sums over.
struct Span {
  uint32_t from = 0, k = 0;
  bool partial = false;

  Attributes attributes() const { return partial ? Attributes{{"from", from}, {"k", k}} : Attributes{}; }

  float dot(const Matrix& x, uint32_t row, const Matrix& weights, uint32_t output,
            bool transposed = false) const {
    float sum = 0;
    for (uint32_t i = from; i < from + k; ++i)
      sum += x(row, i) * (transposed ? weights(i, output) : weights(output, i));
    return sum;
  }
};

inline Attributes gated_attributes(Activation activation) {
  Attributes attributes{{"gated", 1}};
  if (activation != Activation::kSilu) attributes["activation"] = static_cast<int>(activation);
  return attributes;
}

/// The first column of a part. The parts share the whole grains as evenly as they can, and the last has the
/// rest.
inline uint32_t start_of_part(uint32_t part, uint32_t parts, uint32_t k, uint32_t grain) {
  return part == parts ? k : k / grain * part / parts * grain;
}

/// Split-K: partial matmuls in float32, which start on multiples of `grain`, and their sum in order.
inline Value sum_of_parts(Graph& graph, const Node& node, uint32_t parts, uint32_t grain,
                          const std::function<Op(const Span&)>& product_over) {
  const uint32_t k = graph[node.inputs[0]].shape.cols;
  std::vector<Value> terms;
  for (uint32_t part = 0; part < parts; ++part) {
    const uint32_t from = start_of_part(part, parts, k, grain),
                   end = start_of_part(part + 1, parts, k, grain);
    terms.push_back(graph.named(fmt::format("{}.part{}", node.name, part),
                                graph.add(product_over({from, end - from, true}), node.inputs,
                                          {DType::kF32, node.shape.rows, node.shape.cols})));
  }
  return sum(graph, terms, node.shape.dtype);
}

/// A share in which the ranks have the columns of a product's first input, if there is one.
inline std::optional<Share> cut_along_k(const ShareRequest& request) {
  const Node& x = request.input(0);
  if (!x.op) return std::nullopt;
  const uint32_t k = x.shape.cols, ranks = request.ranks;
  std::vector cuts{Share::padded(k, ranks)};
  if (k % (ranks * kAtomRows) == 0) cuts.push_back(Share::of_cols({{k, k / ranks}}));
  if (const auto own = x.op->sharding.own ? x.op->sharding.own(request.graph, x, ranks) : std::nullopt)
    cuts = {*own};
  const auto found = std::ranges::find_if(cuts, [&](const Share& cut) { return request.is_local(0, cut); });
  return found != cuts.end() ? std::optional(*found) : std::nullopt;
}

/// The ways to compute `rows` by `cols` sums over `k` columns as matmul µops, the usual one first.
std::vector<Decomposition> on_tensor_cores(uint32_t rows, uint32_t cols, uint32_t k, DType operands,
                                           Encoding encoding);

}  // namespace headrace::ops
