// attend MODULE DEVICE: tests the handlers of linear attention on the device, and then decodes with it on the
// CPU.
#include <headrace/operator_library.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <random>
#include <vector>

namespace {

namespace hg = headrace::graph;

constexpr uint32_t kHeads = 3, kKeys = 16, kValues = 32, kSteps = 5;
constexpr float kDecay = 0.9F;
constexpr hg::Shape kState{hg::DType::kF32, kHeads, (kKeys + 1) * kValues};
constexpr hg::Shape kKey{hg::DType::kF32, kHeads, kKeys}, kValue{hg::DType::kF32, kHeads, kValues};

void check_handlers(const char* device) {
  for (const auto& [keys, values] : {std::pair{8U, 16U}, {128U, 128U}, {40U, 272U}}) {
    const hg::Shape state{hg::DType::kF32, 2, (keys + 1) * values};
    const hg::Shape q{hg::DType::kBf16, 2, keys}, k{hg::DType::kF32, 2, keys}, v{hg::DType::kBf16, 2, values};
    hg::check_operator("linear_attention",
                       {.inputs = {state, q, k, v}, .attributes = {{"decay", 0.5}}, .device = device});
  }
}

/// The relu is fused: each task computes that of its own keys.
hg::Program compile_step() {
  hg::Graph graph;
  const hg::Value state = graph.input("state", kState), q = graph.input("q", kKey),
                  v = graph.input("v", kValue);
  const hg::Value k = graph.unary("relu", graph.input("k", kKey));
  graph.output("next", graph.apply("linear_attention", {state, q, k, v}, {{"decay", kDecay}}));
  return graph.compile({.device = "cpu"});
}

struct Token {
  std::vector<float> q, k, v;
};

/// With no state: the sum over all earlier tokens of decay^age * (q · relu(k)) * v.
float attended(const std::vector<Token>& tokens, uint32_t head, uint32_t col) {
  float sum = 0;
  for (const Token& token : tokens) {
    float score = 0;
    for (uint32_t i = head * kKeys; i < (head + 1) * kKeys; ++i)
      score += tokens.back().q[i] * std::max(token.k[i], 0.0F);
    sum = kDecay * sum + score * token.v[head * kValues + col];
  }
  return sum;
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) {
    std::cerr << "usage: attend MODULE DEVICE\n";
    return 2;
  }
  hg::load_operators(arguments[1]);
  check_handlers(arguments[2]);

  std::mt19937 engine(1);
  const auto random = [&](const hg::Shape& shape) {
    std::vector<float> values(size_t{shape.rows} * shape.cols);
    std::ranges::generate(values, [&] { return std::normal_distribution<float>()(engine); });
    return values;
  };
  hg::Program step = compile_step();
  std::vector<float> state(size_t{kHeads} * kState.cols), next = state;
  std::vector<Token> tokens;
  while (tokens.size() < kSteps) {
    const Token& token = tokens.emplace_back(Token{random(kKey), random(kKey), random(kValue)});
    step.run({{"state", {state.data(), kState}},
              {"q", {token.q.data(), kKey}},
              {"k", {token.k.data(), kKey}},
              {"v", {token.v.data(), kValue}},
              {"next", {next.data(), kState}}});
    std::swap(state, next);

    for (uint32_t i = 0; i < kHeads * kValues; ++i) {
      const uint32_t head = i / kValues, col = i % kValues;
      const float actual = state[head * kState.cols + kKeys * kValues + col],
                  expected = attended(tokens, head, col);
      if (std::abs(actual - expected) < 1e-4F) continue;
      std::cerr << "o[" << head << ", " << col << "] is " << actual << ", not " << expected << '\n';
      return 1;
    }
  }
  std::cout << kSteps << " steps agree with attention over all earlier tokens\n";
}
