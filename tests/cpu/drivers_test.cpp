// Neither the driver nor the number of threads may change a single bit of a result.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "compiler/compile.h"
#include "ops/elementwise/op.h"
#include "ops/matvec/op.h"
#include "ops/rms_norm/op.h"
#include "runtime/cpu/device.h"

namespace headrace {
namespace {

/// A gated block whose result is the next step's input, with sizes that leave every kind of overhang.
Graph feedback_block() {
  constexpr uint32_t kRows = 3, kNarrow = 203, kWide = 1100;
  Graph graph;
  const Value x = graph.input("x", {.copies = 2, .rows = kRows, .cols = kNarrow});
  const auto widened = [&](const char* name) {
    return ops::matvec(graph, x, graph.input(name, {.rows = kWide, .cols = kNarrow}), DType::kF32);
  };
  const Value gate = widened("gate"), up = widened("up");
  const Value hidden = ops::swiglu(graph, gate, up, DType::kBf16);
  const Value y =
      ops::matvec(graph, hidden, graph.input("down", {.rows = kNarrow, .cols = kWide}), DType::kF32);
  graph.output("y", y);
  graph.feed(x, ops::rms_norm(graph, y, graph.input("scale", {.cols = kNarrow}), 1e-5F, DType::kBf16));
  return graph;
}

std::vector<float> result_on(Device& device, const Program& program) {
  Bindings buffers;
  for (const TensorDecl& tensor : program.tensors) {
    if (tensor.role != Role::kInput && tensor.role != Role::kOutput) continue;
    const auto& buffer = buffers[tensor.name] = device.allocate(tensor.layout, Residence::kDevice);
    if (tensor.role == Role::kInput) buffer->fill_random(buffers.size(), 0, 0.5F);
  }
  device.load(program, buffers, {})->run(5);
  Buffer& y = *buffers.at("y");
  std::vector<float> result(y.layout().total_rows() * y.layout().cols);
  y.read(0, std::as_writable_bytes(std::span(result)));
  return result;
}

TEST(Drivers, AgreeBitForBit) {
  for (const Machine& machine : {Machine::cpu(3), Machine::hopper()}) {
    const Program program = compile(feedback_block(), machine);
    const std::vector<float> expected = result_on(*open_cpu_device(1), program);
    ASSERT_TRUE(std::ranges::all_of(expected, [](float value) { return std::isnormal(value); }));
    for (const uint32_t threads : {2, 7}) EXPECT_EQ(result_on(*open_cpu_device(threads), program), expected);
    for (const uint64_t seed : {0, 1}) {
      EXPECT_EQ(result_on(*open_adversarial_device(machine, seed), program), expected);
    }
  }
}

}  // namespace
}  // namespace headrace
