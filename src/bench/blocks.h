// Pieces of a model that are timed alone. Nodes have the names that they have in a model.
#pragma once

#include "bench/workload.h"

namespace headrace::bench {

/// For each layer: a norm, the three projections, RoPE, and the update of the cache. The queries are the next
/// layer's input.
Workload qkv_and_rope(llm::Config config);

/// For each layer: a norm, gate and up, SwiGLU, down, and the residual sum.
Workload mlp_block(llm::Config config);

/// One row of the embedding table and its norm.
Workload embedding_and_norm(const llm::Config& config);

/// The logits of one row.
Workload one_product(const llm::Config& config);

/// `c` [m, n] is `x` [m, k] times the transpose of `w` [n, k], all of one type. The steps take turns with
/// copies of `w`, so that no cache still has it.
Workload gemm(uint32_t m, uint32_t n, uint32_t k, DType dtype);

/// Llama-3.1-8B's heads: causal attention of `tokens` rows that follow `cached` positions.
Workload causal_attention(uint32_t tokens, uint32_t cached);

/// A program in which each core does nothing but small loads that hit the cache, and a few stores.
struct Chatter {
  Workload work;  // its tensors
  Program program;
  uint32_t uops = 0;  // of a memory core in a step
};

Chatter make_chatter(uint32_t cores);

}  // namespace headrace::bench
