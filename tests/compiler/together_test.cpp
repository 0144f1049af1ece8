// Graphs that were built apart, as one.
#include "graph/together.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <array>

#include "compiler/case.h"
#include "compiler/compile.h"
#include "ops/attention/op.h"
#include "ops/elementwise/op.h"
#include "ops/gather/op.h"
#include "ops/matmul/op.h"
#include "support/devices.h"

namespace headrace {
namespace {

using enum DType;
using testing::HasSubstr, testing::ThrowsMessage;

class Together : public DeviceTest {};
HEADRACE_ON_EVERY_DEVICE(Together);

TEST_P(Together, GraphsShareWhatTheyReadAndKeepToTheirCores) {
  Case c;  // it has the data of both
  const Value x = c.random(kBf16, 40, 200), w = c.random(kBf16, 136, 200), ids = c.integers(3, {39, 0, 7});
  const Value sum = c.graph.plane(c.random_tensor({.copies = 2, .rows = 3, .cols = 200}), 0);
  const auto input = [&](Graph& graph, Value own) {
    const TensorDecl& tensor = c.graph[c.graph[own].plane.tensor];
    return graph.input(tensor.name, tensor.layout);
  };
  Graph product, rows;
  const Value factor = input(product, x);
  product.output("y", product.named("c", ops::matmul(product, factor, input(product, w), kF32)));
  const Value picks = input(rows, ids), earlier = input(rows, sum);
  rows.feed(earlier,
            rows.named("c", ops::add(rows, earlier, ops::gather(rows, input(rows, x), picks), kBf16)));

  const auto results_of = [&](const Graph& graph) {
    Case own = c;
    own.graph = graph;
    return own.evaluated(3);
  };
  const Graph both = together(std::array{NamedGraph{"a", product}, NamedGraph{"b", rows}});
  EXPECT_EQ(results_of(both).at("y"), results_of(product).at("y"));
  EXPECT_EQ(results_of(both).at("t3"), results_of(rows).at("t3"));

  Machine machine = device().machine();
  machine.cores = 2;
  const Program program =
      compile(both, machine, {.pinned = {{"a.c", {.first_core = 1, .cores = 1}}, {"b.c", {.cores = 1}}}});
  for (const auto& [core, opcode] : {std::pair{0, opcode_of("matmul")}, {1, opcode_of("add")}})
    EXPECT_EQ(std::ranges::count(program.cores[core].compute[0], opcode, &Uop::opcode), 0);
  c.graph = both;
  c.expect_match(device(), program, kBf16Tolerance, 3);
}

TEST(Independence, IsRefusedWithTheBufferThatBreaksIt) {
  const auto copying = [](const std::string& name, const std::string& from, const std::string& to,
                          uint32_t cols = 8) {
    NamedGraph part{name};
    part.graph.output(to, ops::cast(part.graph, part.graph.input(from, {.cols = cols}), kBf16));
    return part;
  };
  const auto refusal = [](const NamedGraph& first, const NamedGraph& second, const std::string& cause) {
    EXPECT_THAT([&] { together(std::array{first, second}); }, ThrowsMessage<InputError>(HasSubstr(cause)));
  };
  const NamedGraph a = copying("a", "x", "y");
  refusal(a, copying("b", "z", "y"), "both use `y`, and `a` writes it");
  refusal(a, copying("b", "y", "z"), "both use `y`, and `a` writes it");
  refusal(a, copying("b", "z", "x"), "both use `x`, and `b` writes it");
  refusal(a, copying("b", "x", "z", 16), "the shape or type of `x`");
  refusal(a, copying("a", "x", "z"), "two graphs are called `a`");

  Graph appends;
  const Value keys = appends.input("keys", {.cols = 64}),
              cache = appends.input("cache", {.rows = 64, .cols = 128});
  ops::append(appends, keys, keys, {.data = cache, .slots = appends.input("slots", {.dtype = kI32})}, 64);
  refusal({"a", appends}, {"b", appends}, "both use `cache`");
}

}  // namespace
}  // namespace headrace
