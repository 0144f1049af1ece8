#include "bench/blocks.h"

#include <algorithm>
#include <bit>

#include "check/check.h"
#include "isa/footprint.h"
#include "isa/require.h"
#include "models/step.h"
#include "ops/attention/op.h"
#include "ops/attention_rows/op.h"
#include "ops/elementwise/op.h"
#include "ops/gather/op.h"
#include "ops/matmul/op.h"
#include "ops/matvec/op.h"
#include "ops/rms_norm/op.h"
#include "ops/rope/op.h"

namespace headrace::bench {

using enum DType;

namespace {

constexpr uint32_t kMostGemmSide = 1 << 18, kMostTokens = 1 << 16;
constexpr uint32_t kHeads = 32, kKvHeads = 8, kHead = 128;

}  // namespace

Workload qkv_and_rope(const llm::Config& config) {
  Graph g;
  const uint32_t layers = config.layers, width = config.heads * config.head,
                 kv = config.kv_heads * config.head;
  const TensorId norm = g.tensor("attention_norm", {.planes = layers, .cols = width});
  const TensorId queries = g.tensor("q_weight", {.planes = layers, .rows = width, .cols = width});
  const TensorId keys = g.tensor("k_weight", {.planes = layers, .rows = kv, .cols = width});
  const TensorId values = g.tensor("v_weight", {.planes = layers, .rows = kv, .cols = width});
  const TensorId cache = g.tensor(llm::tensors::kCache, llm::cache_layout(config, 1));
  const Value positions = g.input("positions", {.dtype = kI32}), slots = g.input("slots", {.dtype = kI32});
  const Value frequencies = g.input("frequencies", llm::frequencies_layout(config));

  Value x = g.input("x", {.cols = width});
  for (uint32_t layer = 0; layer < layers; ++layer) {
    const Value normed = ops::rms_norm(g, x, g.plane(norm, layer), config.norm_eps, kBf16);
    const auto rotated = [&](const std::string& name, TensorId weights) {
      const Value product = g.named(name + "_product", ops::matvec(g, normed, g.plane(weights, layer), kF32));
      return g.named(name, ops::rope(g, product, positions, frequencies, kBf16, ops::Pairs::kAdjacent));
    };
    x = rotated("q", queries);
    const Value k = rotated("k", keys),
                v = g.named("v", ops::matvec(g, normed, g.plane(values, layer), kBf16));
    ops::append(g, k, v, {.data = g.plane(cache, layer), .slots = slots}, config.head);
  }
  g.output("y", x);
  return {std::move(g), {{"positions", {128}}}};
}

Workload mlp_block(const llm::Config& config) {
  Graph g;
  const Layout wide{.planes = config.layers, .rows = config.intermediate, .cols = config.hidden};
  const TensorId norm = g.tensor("mlp_norm", {.planes = config.layers, .cols = config.hidden});
  const TensorId gate = g.tensor("gate_weight", wide), up = g.tensor("up_weight", wide);
  const TensorId down =
      g.tensor("down_weight", {.planes = config.layers, .rows = wide.cols, .cols = wide.rows});

  Value x = g.input("x", {.cols = config.hidden});
  for (uint32_t layer = 0; layer < config.layers; ++layer) {
    const auto product = [&](const std::string& name, Value input, TensorId weights) {
      return g.named(name + "_product", ops::matvec(g, input, g.plane(weights, layer), kF32));
    };
    const Value normed = ops::rms_norm(g, x, g.plane(norm, layer), config.norm_eps, kBf16);
    const Value gated = product("gate", normed, gate);
    const Value hidden = g.named("hidden", ops::swiglu(g, gated, product("up", normed, up), kBf16));
    x = g.named("residual", ops::add(g, x, product("down", hidden, down), kBf16));
  }
  g.output("y", x);
  return {std::move(g)};
}

Workload embedding_and_norm(const llm::Config& config) {
  Graph g;
  const Value table = g.input("embedding", {.rows = config.vocab, .cols = config.hidden});
  const Value embedded = g.named("embedded", ops::gather(g, table, g.input("tokens", {.dtype = kI32})));
  g.output("y", ops::rms_norm(g, embedded, g.input("norm", {.cols = config.hidden}), config.norm_eps, kBf16));
  return {std::move(g)};
}

Workload one_product(const llm::Config& config) {
  Graph g;
  const Value table = g.input("embedding", {.rows = config.vocab, .cols = config.hidden});
  g.output("y", ops::matvec(g, g.input("x", {.cols = config.hidden}), table, kF32));
  return {std::move(g)};
}

Workload gemm(uint32_t m, uint32_t n, uint32_t k, DType dtype) {
  constexpr uint64_t kBeyondCaches = 128 << 20, kMostCopies = 64;
  require(std::min({m, n, k}) >= 1 && std::max({m, n, k}) <= kMostGemmSide,
          "the sizes of a product are from 1 to {}", kMostGemmSide);
  Layout weights{.dtype = dtype, .rows = n, .cols = k};
  weights.copies = std::bit_ceil(std::min(ceil_div(kBeyondCaches, weights.bytes()), kMostCopies));
  Graph g;
  const Value x = g.input("x", {.dtype = dtype, .rows = m, .cols = k}), w = g.input("w", weights);
  g.output("c", g.named("c", ops::matmul(g, x, w, dtype)));
  return {.graph = std::move(g),
          .flops = 2.0 * m * n * k,
          .shape = fmt::format("gemm-{}x{}x{}-{}", m, n, k, name_of(dtype))};
}

Workload causal_attention(uint32_t tokens, uint32_t cached) {
  require(tokens >= 1 && tokens <= kMostTokens && cached <= kMostTokens,
          "attention is timed for up to {} tokens", kMostTokens);
  const uint32_t page_rows = attention_tile(kHead).rows, pages = ceil_div(cached + tokens, page_rows);
  Graph g;
  const Value q = g.input("q", {.rows = tokens, .cols = kHeads * kHead});
  const Value k = g.input("k", {.rows = tokens, .cols = kKvHeads * kHead});
  const Value v = g.input("v", {.rows = tokens, .cols = kKvHeads * kHead});
  const ops::KvCache cache{g.input("cache", {.rows = pages * page_rows, .cols = 2 * kKvHeads * kHead}),
                           g.input("pages", {.dtype = kI32, .cols = pages}),
                           g.input("positions", {.dtype = kI32, .rows = tokens}),
                           g.input("slots", {.dtype = kI32, .rows = tokens})};
  g.output("attended", g.named("attended", ops::attention_rows(g, q, k, v, cache, kHead, 0)));
  return {.graph = std::move(g),
          .tables = sequence_tables(cached, tokens, page_rows),
          .deviation = 1,
          .flops = 4.0 * kHeads * kHead * tokens * (cached + tokens / 2.0)};
}

Chatter make_chatter(uint32_t cores) {
  // Loads go in rounds to each of a few buffers, so that the next round need not wait for this one's store.
  constexpr uint32_t kTurns = 64, kBuffers = 4, kLoads = 15, kPlaceBytes = 256;
  const auto place = [](uint32_t buffer, uint32_t load) {
    return (buffer * (kLoads + 1) + load) * kPlaceBytes;
  };
  Chatter chatter{.uops = kTurns * kBuffers * (kLoads + 1)};
  chatter.work.graph.tensor("x", {.dtype = kF32, .rows = cores * kLoads, .cols = kPlaceBytes / 4});
  chatter.work.graph.tensor("y", {.dtype = kF32, .rows = cores, .cols = 4});
  std::string text =
      fmt::format("headrace-program 1\narena_bytes {}\ninput x f32[{}, {}]\noutput y f32[{}, 4]\n",
                  place(kBuffers, 0), cores * kLoads, kPlaceBytes / 4, cores);
  for (uint32_t core = 0; core < cores; ++core) {
    std::string memory, compute;
    for (uint32_t buffer = 0; buffer < kBuffers; ++buffer) {
      for (uint32_t load = 0; load < kLoads; ++load) {
        memory += fmt::format("load x[{}, :] to=f32@{} after={} flow={} send\n", core * kLoads + load,
                              place(buffer, load), kBuffers, load);
      }
      memory += fmt::format("store y[{}, :] from=f32@{} recv\n", core, place(buffer, kLoads));
      compute += fmt::format("copy out=f32@{} a=f32@{} rows=1 cols=4 recv={} send\n", place(buffer, kLoads),
                             place(buffer, 0), kLoads);
    }
    text += fmt::format("core {0}\nmemory\nloop r1, {1}\n{2}end\ncompute 0\nloop r1, {1}\n{3}end\n", core,
                        kTurns, memory, compute);
  }
  chatter.program = parse_program(text, "chatter");
  ensure(!check_program(chatter.program), "the benchmark's own program is right");
  return chatter;
}

}  // namespace headrace::bench
