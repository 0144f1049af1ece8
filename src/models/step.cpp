#include "models/step.h"

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "isa/footprint.h"
#include "isa/require.h"
#include "ops/attention/op.h"
#include "ops/attention_rows/op.h"
#include "ops/deal/op.h"
#include "ops/elementwise/op.h"
#include "ops/experts/op.h"
#include "ops/gather/op.h"
#include "ops/matmul/op.h"
#include "ops/matvec/op.h"
#include "ops/merge/op.h"
#include "ops/rms_norm/op.h"
#include "ops/rope/op.h"
#include "ops/sample/op.h"

namespace headrace::llm {
namespace {

using enum DType;

/// Whether a tall chunk's tokens can be dealt to their experts, for the tensor cores.
bool can_deal(const Config& config) {
  return config.experts.intermediate % kPanelRows == 0 && config.experts.top <= kChooseMaxTop &&
         deal_slots(kMaxChunkRows, config.experts.top, config.experts.count) * kPanelRows <= UINT16_MAX;
}

/// Builds one step. Values are bf16 where they feed a product or join the residual stream, and stay f32
/// between a product and the next such place.
class Transformer {
 public:
  Transformer(const Config& config, const Capacity& capacity, uint32_t sequences, uint32_t span,
              const Adaptation& adaptation)
      : config_(config), span_(span), rows_(sequences * span) {
    for (const Weight& weight : weights_of(config)) layouts_[weight.name] = weight.layout;
    for (const Weight& factor : factors_of(config, adaptation.bank)) layouts_[factor.name] = factor.layout;
    // A tall step takes long enough for the host to keep up without a ring.
    const Layout ring{.dtype = kI32, .copies = span > kAttentionMaxFresh ? 1 : kRingSteps, .rows = rows_};
    tokens_ = graph_.input(tensors::kTokens, ring);
    positions_ = graph_.input(tensors::kPositions, ring);
    slots_ = graph_.input(tensors::kSlots, ring);
    pages_ = graph_.input(
        tensors::kPages,
        {.dtype = kI32, .rows = sequences, .cols = ceil_div(capacity.context, page_rows(config))});
    frequencies_ = graph_.input(tensors::kFrequencies, frequencies_layout(config));
    cache_ = graph_.tensor(tensors::kCache, cache_layout(config, capacity.pages));
    if (adaptation.bank.ranks != 0) low_rank_.emplace(graph_, adaptation, sequences, rows_);
  }

  void split_attention(uint32_t parts) {
    parts_ = {
        graph_.input(tensors::kPartPages, {.dtype = kI32, .rows = parts, .cols = graph_[pages_].shape.cols}),
        graph_.input(tensors::kSpans, {.dtype = kI32, .copies = kRingSteps, .rows = parts, .cols = 2}),
        graph_.input(tensors::kOwners, {.dtype = kI32, .rows = parts})};
  }

  /// From the tokens to the residual stream after the last layer.
  Value body() {
    Value x = graph_.named("embedded", ops::gather(graph_, weight(std::string(kEmbedding), 0), tokens_));
    for (uint32_t layer = 0; layer < config_.layers; ++layer) {
      x = graph_.named("mid",
                       ops::add(graph_, x, attention(norm("attention_norm", layer, x, kBf16), layer), kBf16));
      x = graph_.named("residual", ops::add(graph_, x, mlp(norm("mlp_norm", layer, x, kBf16), layer), kBf16));
    }
    return x;
  }

  void head(Value x) {
    x = norm("final_norm", 0, x, kBf16);
    const Value table = weight(std::string(config_.tied ? kEmbedding : kHead), 0);
    const Value logits = graph_.named(tensors::kLogits, ops::matvec(graph_, x, table, kF32));
    const Value settings =
        graph_.input(tensors::kSettings, {.dtype = kI32, .rows = rows_, .cols = kSampleSettingsWords});
    const Value sampled = graph_.named(tensors::kSampled, ops::sample(graph_, logits, settings, positions_));
    graph_.output(tensors::kLogits, logits);
    graph_.output(tensors::kSampled, sampled, kRingSteps);
    graph_.feed(tokens_, sampled);
  }

  Graph finish() && { return std::move(graph_); }

 private:
  Value attention(Value x, uint32_t layer) {
    const Value q = rotated("q", layer, x);
    const Value k = rotated("k", layer, x);
    const Value v = graph_.named("v", linear("v", layer, x, kBf16));
    const ops::KvCache cache{graph_.plane(cache_, layer), pages_, positions_, slots_};
    const Value attended = graph_.named("attended", attend(q, k, v, cache, config_.windows[layer]));
    ops::append(graph_, k, v, cache, config_.head);
    return linear("o", layer, attended, kF32);
  }

  Value attend(Value q, Value k, Value v, const ops::KvCache& cache, uint32_t window) {
    const uint32_t head = config_.head;
    if (span_ > kAttentionMaxFresh) return ops::attention_rows(graph_, q, k, v, cache, head, window);
    if (!parts_ || window != 0)
      return ops::attention(graph_, q, k, v, cache, {.head = head, .window = window, .span = span_});
    const Value parts =
        graph_.named("attended_parts", ops::attention_part(graph_, q, k, v, cache, *parts_, head));
    return ops::merge(graph_, parts, parts_->owners, rows_, head);
  }

  Value mlp(Value x, uint32_t layer) {
    const std::vector<uint32_t>& sparse = config_.experts.layers;
    const auto before = static_cast<uint32_t>(std::ranges::lower_bound(sparse, layer) - sparse.begin());
    if (!std::ranges::binary_search(sparse, layer)) return dense(x, layer - before);
    return rows_ > kPanelRows && can_deal(config_) ? dealt_mixture(x, before) : mixture(x, before);
  }

  Value dense(Value x, uint32_t plane) {
    const Value gate = linear("gate", plane, x, kF32);
    const Value up = linear("up", plane, x, kF32);
    return linear("down", plane, graph_.named("hidden", ops::swiglu(graph_, gate, up, kBf16)), kF32);
  }

  /// A few rows read only the experts that they choose. Up to a panel of them choose nearly all, and the
  /// tensor cores take no longer for all the rows than for an expert's own.
  Value mixture(Value x, uint32_t plane) {
    const Experts& experts = config_.experts;
    const bool picks = rows_ <= kMatvecMaxRows;
    const ops::Routing routing{experts.top, experts.normalises,
                               picks ? std::min(experts.count, rows_ * experts.top) : experts.count};
    const Value logits = graph_.named("router_logits", ops::matvec(graph_, x, weight("router", plane), kF32));
    const Value weights = graph_.named("expert_weights", ops::route_weights(graph_, logits, routing));
    const Value chosen =
        picks ? graph_.named("chosen", ops::route_experts(graph_, logits, routing)) : Value{};
    const auto product = [&](const std::string& name, Value input, bool across) {
      Value matrix = weight(name, plane);
      if (picks)
        matrix =
            graph_.named(name + "_picked", ops::pick(graph_, matrix, chosen, {experts.intermediate, across}));
      return graph_.named(name + "_product", ops::matvec(graph_, input, matrix, kF32));
    };
    const Value gate = product("gate_experts", x, false), up = product("up_experts", x, false);
    const Value hidden = graph_.named("expert_hidden", ops::swiglu(graph_, gate, up, picks ? kF32 : kBf16));
    return product("down_experts", graph_.named("weighed", ops::weigh(graph_, hidden, weights, kBf16)), true);
  }

  /// Each expert multiplies only its own tokens.
  Value dealt_mixture(Value x, uint32_t plane) {
    const Experts& experts = config_.experts;
    const ops::Routing routing{experts.top, experts.normalises};
    const Value logits = graph_.named("router_logits", ops::matvec(graph_, x, weight("router", plane), kF32));
    const Value weights = graph_.named("expert_weights", ops::choose_weights(graph_, logits, routing));
    const Value chosen = graph_.named("chosen", ops::choose_experts(graph_, logits, routing));
    const auto list = [&](const std::string& name, DealList which) {
      return graph_.named(name, ops::deal(graph_, chosen, experts.count, which));
    };
    const Value slots = list("slot_experts", DealList::kExperts);
    const Value dealt =
        graph_.named("dealt", ops::gather(graph_, x, list("dealt_tokens", DealList::kTokens)));
    const auto picked = [&](const std::string& name, bool across) {
      return graph_.named(name + "_picked",
                          ops::pick(graph_, weight(name, plane), slots, {experts.intermediate, across}));
    };
    const Value gate = picked("gate_experts", false), up = picked("up_experts", false);
    const Value hidden = graph_.named("expert_hidden", ops::grouped_matmul(graph_, dealt, gate, up, kBf16));
    const Value down = graph_.named(
        "down_experts_product", ops::grouped_matmul(graph_, hidden, picked("down_experts", true), {}, kBf16));
    const Value returned =
        graph_.named("returned", ops::gather(graph_, down, list("dealt_rows", DealList::kRows)));
    return graph_.named("combined", ops::combine(graph_, returned, weights, kF32));
  }

  Value rotated(const std::string& name, uint32_t layer, Value x) {
    x = linear(name, layer, x, kF32);
    if (config_.qk_norm) x = norm(name + "_norm", layer, x, kF32);
    return graph_.named(name, ops::rope(graph_, x, positions_, frequencies_, kBf16, ops::Pairs::kAdjacent));
  }

  Value linear(const std::string& name, uint32_t layer, Value x, DType result) {
    const std::string matrix = name + "_weight";
    const bool adapted = layouts_.contains(shrink_of(matrix)), biased = layouts_.contains(name + "_bias");
    Value y = graph_.named(name + "_product",
                           ops::matvec(graph_, x, weight(matrix, layer), adapted || biased ? kF32 : result));
    if (adapted) {
      const Value shrinks = weight(shrink_of(matrix), layer), expands = weight(expand_of(matrix), layer);
      y = low_rank_->adapted(name, y, x, shrinks, expands, biased ? kF32 : result);
    }
    return biased ? graph_.named(name + "_biased", ops::add(graph_, y, weight(name + "_bias", layer), result))
                  : y;
  }

  Value norm(const std::string& name, uint32_t layer, Value x, DType result) {
    return graph_.named(name + "ed", ops::rms_norm(graph_, x, weight(name, layer), config_.norm_eps, result));
  }

  /// Declares a tensor at its first use, so that a graph lists only the weights that it reads.
  Value weight(const std::string& name, uint32_t layer) {
    if (!declared_.contains(name)) declared_[name] = graph_.tensor(name, layouts_.at(name));
    return graph_.plane(declared_[name], layer);
  }

  const Config& config_;
  uint32_t span_, rows_;
  Graph graph_;
  std::map<std::string, Layout> layouts_;
  std::map<std::string, TensorId> declared_;
  Value tokens_{}, positions_{}, slots_{}, pages_{}, frequencies_{};
  TensorId cache_{};
  std::optional<ops::KvParts> parts_;
  std::optional<LowRank> low_rank_;
};

}  // namespace

uint32_t most_chunk_rows(const Config& config) {
  // If all experts see every row, the arithmetic outlasts the reading past this many.
  constexpr uint32_t kMostUndealt = 256;
  return config.experts.layers.empty() || can_deal(config) ? UINT32_MAX : kMostUndealt;
}

Layout frequencies_layout(const Config& config) { return {.dtype = kF32, .cols = config.head / 2}; }

void require_batch(uint32_t batch) {
  require(batch >= 1 && batch <= kMaxBatch, "batch is {}, but it must be from 1 to {}", batch, kMaxBatch);
}

Graph decode_graph(const Config& config, const Capacity& capacity, uint32_t batch, uint32_t parts,
                   const Adaptation& adaptation) {
  require_batch(batch);
  Transformer transformer(config, capacity, batch, 1, adaptation);
  if (parts != 0) transformer.split_attention(parts);
  transformer.head(transformer.body());
  return std::move(transformer).finish();
}

Graph prefill_graph(const Config& config, const Capacity& capacity, uint32_t rows,
                    const Adaptation& adaptation) {
  require(rows <= most_chunk_rows(config), "a chunk of this model with experts has at most {} tokens, not {}",
          most_chunk_rows(config), rows);
  Transformer transformer(config, capacity, 1, rows, adaptation);
  transformer.body();
  return std::move(transformer).finish();
}

}  // namespace headrace::llm
