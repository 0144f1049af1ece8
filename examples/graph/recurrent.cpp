// A recurrent cell, h = tanh(x W' + h U'), which runs once for each input and keeps h in between.
#include <headrace/graph.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <random>
#include <vector>

namespace {

namespace hg = headrace::graph;

constexpr uint32_t kWidth = 96;
constexpr hg::Shape kRow{hg::DType::kF32, 1, kWidth}, kSquare{hg::DType::kF32, kWidth, kWidth};

hg::Program compile_cell() {
  hg::Graph graph;
  const hg::Value x = graph.input("x", kRow), w = graph.input("w", kSquare), u = graph.input("u", kSquare);
  const hg::Value h = graph.state("h", kRow);
  const hg::Value next = graph.unary("tanh", graph.linear(x, w) + graph.linear(h, u));
  graph.feed(h, next);
  graph.output("y", next);
  return graph.compile({.device = "cpu"});
}

std::vector<float> random_floats(size_t count, float deviation, std::mt19937& engine) {
  std::vector<float> values(count);
  std::ranges::generate(values, [&] { return std::normal_distribution<float>(0, deviation)(engine); });
  return values;
}

}  // namespace

int main() {
  std::mt19937 engine(1);
  const std::vector<float> w = random_floats(kWidth * kWidth, 0.1F, engine);
  const std::vector<float> u = random_floats(kWidth * kWidth, 0.1F, engine);
  std::vector<float> y(kWidth), expected(kWidth);

  hg::Program cell = compile_cell();
  cell.bind({{"w", {w.data(), kSquare}}, {"u", {u.data(), kSquare}}});

  for (int step = 0; step < 8; ++step) {
    const std::vector<float> x = random_floats(kWidth, 1, engine), h = expected;
    cell.run({{"x", {x.data(), kRow}}, {"y", {y.data(), kRow}}});

    for (uint32_t i = 0; i < kWidth; ++i) {
      float sum = 0;
      for (uint32_t j = 0; j < kWidth; ++j) sum += x[j] * w[i * kWidth + j] + h[j] * u[i * kWidth + j];
      expected[i] = std::tanh(sum);
      if (std::abs(y[i] - expected[i]) < 1e-4F) continue;
      std::cerr << "step " << step << ": y[" << i << "] is " << y[i] << ", not " << expected[i] << '\n';
      return 1;
    }
  }
  std::cout << "8 steps agree with the plain loop\n";
}
