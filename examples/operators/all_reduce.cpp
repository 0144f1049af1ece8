// all_reduce MODULE: two CPU devices each multiply half of x by half of the weights, and both get the whole
// product.
#include <headrace/operator_library.h>

#include <algorithm>
#include <future>
#include <iostream>
#include <random>
#include <vector>

namespace {

namespace hg = headrace::graph;

constexpr uint32_t kHalf = 64, kWidth = 200, kSteps = 20;
constexpr hg::Shape kX{hg::DType::kF32, 1, kHalf}, kWeights{hg::DType::kF32, kWidth, kHalf};
constexpr hg::Shape kY{hg::DType::kF32, 1, kWidth}, kBox{hg::DType::kI32, 1, kWidth};

hg::Program compile_rank() {
  hg::Graph graph;
  const hg::Value own = graph.linear(graph.input("x", kX), graph.input("w", kWeights));
  const hg::Value other =
      graph.apply("exchange", {own, graph.input("outbox", kBox), graph.input("inbox", kBox)});
  graph.output("y", own + other);
  return graph.compile({.device = "cpu", .threads = 2});
}

/// Small whole numbers, so that sums are exact.
std::vector<float> random_floats(size_t count, std::mt19937& engine) {
  std::vector<float> values(count);
  std::ranges::generate(values, [&] { return static_cast<float>(engine() % 9) - 4; });
  return values;
}

struct Rank {
  std::vector<float> w, x{}, y = std::vector<float>(kWidth);
  std::vector<int32_t> inbox = std::vector<int32_t>(kWidth);
  hg::Program program = compile_rank();

  void run(Rank& other) {
    program.run({{"x", {x.data(), kX}},
                 {"w", {w.data(), kWeights}},
                 {"inbox", {inbox.data(), kBox}},
                 {"outbox", {other.inbox.data(), kBox}},
                 {"y", {y.data(), kY}}});
  }
};

}  // namespace

int main(int count, char** arguments) {
  if (count != 2) {
    std::cerr << "usage: all_reduce MODULE\n";
    return 2;
  }
  hg::load_operators(arguments[1]);

  std::mt19937 engine(1);
  Rank first{random_floats(kWidth * kHalf, engine)}, second{random_floats(kWidth * kHalf, engine)};
  for (uint32_t step = 0; step < kSteps; ++step) {
    std::vector<float> expected(kWidth);
    for (Rank* rank : {&first, &second}) {
      rank->x = random_floats(kHalf, engine);
      for (uint32_t i = 0; i < kWidth * kHalf; ++i) expected[i / kHalf] += rank->x[i % kHalf] * rank->w[i];
    }
    auto beside = std::async(std::launch::async, [&] { second.run(first); });
    first.run(second);
    beside.get();
    if (first.y == expected && second.y == expected) continue;
    std::cerr << "step " << step << ": a device does not have the sum of both products\n";
    return 1;
  }
  std::cout << "both devices had the whole product in " << kSteps << " steps\n";
}
