// The rate of the linear attention in examples/operators, against the device's read ceiling.
//
//   linear_attention MODULE [DEVICE [STATE_MIB]]
//
// A step reads each head's state once and writes it once. It counts those bytes, and not q, k, v or the
// output row.
#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <span>

#include "compiler/compile.h"
#include "headrace/operator_library.h"
#include "ops/apply/op.h"
#include "runtime/open.h"

namespace headrace {
namespace {

struct Variant {
  uint32_t keys = 0, values = 0;
  DType operands = DType::kBf16;
};

Graph attention(const Variant& variant, uint32_t heads) {
  Graph graph;
  const auto input = [&](const char* name, DType dtype, uint32_t cols) {
    return graph.input(name, {.dtype = dtype, .rows = heads, .cols = cols});
  };
  const auto [keys, values, dtype] = variant;
  const std::vector inputs{input("state", DType::kF32, (keys + 1) * values), input("q", dtype, keys),
                           input("k", dtype, keys), input("v", dtype, values)};
  graph.output("next", ops::apply(graph, "linear_attention", inputs, {{"decay", 0.5}}, DType::kF32));
  return graph;
}

/// The median of five launches, after one to warm up.
double seconds_per_step(Device& device, const Graph& graph) {
  constexpr uint32_t kSteps = 16;
  Bindings buffers;
  for (const TensorDecl& tensor : graph.tensors()) {
    buffers[tensor.name] = device.allocate(tensor.layout, Residence::kDevice);
    buffers[tensor.name]->fill_random(buffers.size(), 0, 1);
  }
  const auto executable = device.load(compile(graph, device.machine()), buffers, {});
  executable->run(kSteps);
  std::array<double, 5> times{};
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    executable->run(kSteps);
    time = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / kSteps;
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

void sweep(Device& device, uint64_t state_bytes) {
  const double ceiling = device.measure_read_ceiling();
  fmt::print("{}: the read ceiling is {:.0f} GB/s. Bytes are the f32 state, read once and written once.\n",
             device.name(), ceiling / 1e9);
  fmt::print("keys values q,k,v  heads state MiB    µs a step     GB/s  of the ceiling\n");
  for (const Variant& variant :
       {Variant{128, 128}, {128, 128, DType::kF32}, {64, 256}, {192, 128}, {64, 128}, {64, 64}}) {
    const uint64_t head_bytes = uint64_t{variant.keys} * variant.values * sizeof(float);
    const uint32_t cores = device.machine().cores;
    for (const uint64_t bytes : {state_bytes / 4, state_bytes}) {
      const uint32_t heads = round_up(static_cast<uint32_t>(ceil_div(bytes, head_bytes)), cores);
      const auto state = static_cast<double>(heads * head_bytes);
      const double seconds = seconds_per_step(device, attention(variant, heads)), rate = 2 * state / seconds;
      fmt::print("{:4} {:6} {:>5} {:6} {:9.0f} {:12.1f} {:8.0f} {:14.1f}%\n", variant.keys, variant.values,
                 name_of(variant.operands), heads, state / (1 << 20), seconds * 1e6, rate / 1e9,
                 100 * rate / ceiling);
    }
  }
}

}  // namespace
}  // namespace headrace

int main(int count, char** words) {
  const std::span arguments(words, count);
  if (count < 2 || count > 4) {
    fmt::print(stderr, "usage: linear_attention MODULE [DEVICE [STATE_MIB]]\n");
    return 2;
  }
  try {
    headrace::graph::load_operators(arguments[1]);
    const uint64_t mebibytes = count > 3 ? std::max(std::stoull(arguments[3]), 1ULL) : 1024;
    headrace::sweep(*headrace::open_device(count > 2 ? arguments[2] : "auto", 0).device, mebibytes << 20);
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
